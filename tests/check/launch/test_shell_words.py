"""The words that the checker finds for a job are those that bash itself passes to a stand-in `python`."""

import os
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings, strategies

from verl_compat.check.launch.shell_text import PASSED, Piece, Text
from verl_compat.check.launch.shell_words import read

STAND_IN = '#!/bin/sh\nprintf \'%s\\0\' "$@" >> "$SEEN"; printf \'\\1\' >> "$SEEN"\n'


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bash")
    (folder / "python").write_text(STAND_IN)
    (folder / "python").chmod(0o755)
    environment = {"PATH": f"{folder}:{os.defpath}", "SEEN": str(folder / "seen")}

    def compare(script):
        (folder / "seen").write_text("")
        subprocess.run(["bash", "-c", script], env=environment, cwd=folder, check=True, stdin=subprocess.DEVNULL)
        by_bash = [call.split("\0")[:-1] for call in (folder / "seen").read_text("utf-8").split("\1")[:-1]]
        commands = read(Text([Piece(script, 0, is_in_place=True)])).commands
        texts = ([word.text for word in words if word.text != PASSED] for words in commands)
        assert by_bash and [words[words.index("python") + 1 :] for words in texts if "python" in words] == by_bash

    return compare


@pytest.mark.parametrize(
    "script",
    [
        """python "a.b"=1 'c d'=2 e\\ f=3 "g=\\"h\\"" i='[1, 2]' j={k:1} ~l.m "" n\\=1 "o\\p" \\\\q""",
        "python a=1 \\\n  b=2\\\nc \\\n\\\n d=3 # e=4",
        "python a=1 \\\n  b=2 \\\n",
        "python a=1 \\  b=2",
        "python a=1 > log b=2 2>&1 c=3 | cat",
        "cd . && python a=1 > log b=2",
        "X=$'it\\'s'\npython $X $'a b' größe=1 b=2",
        "N=2; (( M = 1 << N )); M=$(((N + N) * 2))\npython a=$N",
        'A="a=1\n  b=2 \\\n c=3"; python $A "$A" x${A}y',
        'A=a=1; A+=" b=2"; A="$A c=3"; python $A',
        'A=(a=1 "b=2 3"\n # why\n c=4); A+=(d=5); A[1]="e=6 7"; python "${A[@]}" ${A[@]} "${A[*]}" ${A[2]} $A',
        'A=(); B=(b=1); python "${A[@]}" ${A[@]+"${A[@]}"} ${B[@]+"${B[@]}"} "${B[@]:1}"',
        'A=${A:-1}; B=; C=c; python a=$A b=${B:-"x y"} ${B:+no} ${C:+c=$C d=2} ${D:=d=3} $D ${E:-e=1 f=2} "${F:-}"',
        'A=${A:-["x"]}; B=${B:-${C:-deep}}; D=${D:-$B/d}; python $A $B $D ${B:?needed}',
        'export A=a=1; declare -a B=(b=2); readonly C="c=3"; python $A ${B[0]} $C',
        'go() { local own=$1; shift; python "$own" "$@" $2; }\ngo a=1 "b=2 3" c=4\ngo d=5',
        'function outer { inner "${@:2}" z=1; }; inner() { python "$@"; }; outer a b',
        'set -- a=1 b=2; python "$@" $1',
        "for n in 1 2; do python n=$n; done",
        'for key in a b; do A+=("$key=1"); done; python "${A[@]}"',
        "A=a=1\nbash <<EOF\n# don't\npython $A \\\n b='\\$A'\nEOF",
        "bash <<'EOF'\nA=a=1\npython $A\nEOF",
        "cat <<EOF | bash\npython a=1\nEOF",
        "cat > job.sh <<EOF\npython a=1\nEOF\nbash job.sh",
        "read -r -d '' A <<EOF\na=1\nb=2\nEOF\npython $A",
        'read -ra A <<< "a=1 b=2"; python "${A[@]}"',
        'mapfile -t A <<EOF\na=1 2\nb=3\nEOF\npython "${A[@]}"',
        "A=$(cat <<EOF\nit's=1\nb=2\nEOF\n)\npython $A $(echo c=3)",
        "A=1; bash -c \"cd . && python a=$A 'b=2 3'\"",
        'C="python a=1"; C="$C b=\'2 3\'"; eval $C',
        'C="python a=1"; $C b=2',
        'echo "python a=1" | bash',
        "P=python; A=1 env B=2 nice -n 5 $P -um a.b c=1",
        "( python a=1 ) ; { python b=2; } ; X=$(python c=3)",
        "if python a=1; then :; fi; ! python b=2 || true",
    ],
)
def test_a_form(compare, script):
    compare(script)


ATOMS = [
    "a.b=1",
    "'x y'",
    '"p q"',
    "\\ ",
    "${S}",
    '"$S"',
    "${E}",
    '"$E"',
    "${U:-u v}",
    '"${U:-u}"',
    "${A[@]}",
    '"${A[@]}"',
]
WORDS = strategies.lists(strategies.sampled_from(ATOMS), min_size=1, max_size=3).map("".join)


@settings(max_examples=80, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(strategies.lists(WORDS, min_size=1, max_size=4), strategies.sampled_from([" ", " \\\n  "]))
def test_words_made_of_any_parts(compare, words, gap):
    compare(f'S=" s t"; E=; A=(1 "2 3")\npython {gap.join(words)} end')
