"""verl's parts as older releases had them, built on the installed release's. `aliases/contracts.py` lists them."""
