"""Lists the traits whose rows do not fit the verl that is importable. Exits 1 if there are any."""

import sys
from pathlib import Path

from verl_compat.catalog.releases import read_ranges
from verl_compat.installed import traits
from verl_compat.installed.detection import detect

if __name__ == "__main__":
    release = detect().release
    lines = [
        f"{name} ({trait.probe}) is declared for {trait.releases}, and is {'present' if present else 'missing'}"
        for name, trait in vars(traits).items()
        if isinstance(trait, traits.Trait)
        and (present := trait.state is traits.State.PRESENT) != (release in read_ranges(trait.releases))
    ]
    heading = f"These rows of {Path(traits.__file__).name} need another range or probe:"
    print("\n".join([heading, *lines]) if lines else "Every trait is as declared.")
    sys.exit(bool(lines))
