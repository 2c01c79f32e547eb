"""Bash itself says what each script means."""

import re
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.launch_files.shell.script import read_script
from meshplan.launch_files.shell.unknown import readable

SCRIPTS = [
    'A=1; B=\'x  y\'; show $A "$B" $B \'$A\' \\$A a\\ b "" x$A"$A"y',
    'A=(one "two words" # a comment\n three); A+=(four); '
    'show "${A[@]}" ${A[@]} "${A[*]}" ${#A[@]} ${A[1]} $A',
    "A=(a b c); I=1; show ${A[$I]} ${A[I+1]} ${A[-1]} pre${A[@]}post",
    'ARGS="--a 1 \\\n  --b 2\n  --c 3"; ARGS+=\' --d\'; ARGS="$ARGS --e"; show $ARGS \\\n last # --not-this',
    'E=; show ${U:-d} ${E:-d} "${E-d}" ${U:=set} $U ${U:+alt} ${E:+alt} ${V:-${U}x} "${W:-"a b"}"',
    "N=4; G=8; show $((N*G)) $(( ($N + 1) * 2 ** 3 / 7 )) $((-7 / 2)) $((-7 % 2)) $[N-1] $(expr $N "
    "\\* $G) `expr 9 / 2`",
    "let A=3*4; ((B = A + 1)); ((B += 2)); show $A $B $((A > B)) $((A < B && B > 0))",
    'S=8B; if [ "$S" = 70B ]; then L=80; elif [[ $S == 8* ]]; then L=32; else L=1; fi; show $L',
    "T=2; [ $T -gt 1 ] && SP=on || SP=off; [ $T -eq 1 ] && X=one; if (( T >= 2 )) && ! false; "
    'then show $SP "${X:-}"; fi',
    'if [ -z "$U" ] && [ ! -n "$V" ]; then show unset; fi; [[ -n "${U:-}" || 1 -lt 2 ]] && show either',
    "case 13b in 7b) H=1;; 13b|14b) H=2 ;; *) H=3;; esac; "
    "show $H\ncase z in\n (a) show a;;\n *) show other\nesac",
    'add() { local n=$1; R="$R --$n $2"; }\nfunction go { show $R "$@" $#; }\nR=; add a 1; add b 2; '
    'go x "y z"',
    "P=/a/b/model.tar.gz; show ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${#P} ${P^^}",
    'CMD="show --x \\"a b\\" --y $((1+1))"; eval $CMD; CMD2="show plain"; $CMD2',
    "read -r -d '' X <<EOF\n--a 1\n--b $((2*2))\nEOF\nshow $X\nY=$(cat "
    "<<'END'\n$literal\nEND\n)\nshow \"$Y\"",
    "export A=1 B=2; declare -a C=(3 4); unset B; show $A ${B:-gone} ${C[@]} 2>/dev/null",
    'declare -A L=([s]=12 ["b"]=70); L[m]=30; K=b; A[0]=x; A[1]=y; show ${L[$K]} ${L["s"]} ${L[m]} "${A[@]}"',
    "f() { while [ $# -gt 0 ]; do case $1 in -a) A=$2; shift 2;; *) R+=$1; shift;; esac; done; }\n"
    "R=; f x -a 1 y; show $A $R",
    "for n in only; do show $n; done; while false; do show never; done; show a#b '#' $(echo  inner  words)",
    'show one `# an aside` two $\'tab\\there\' "a\\"b\\\\c\\d"; { $(echo show) grouped; }',
    "T=1; (T=4); echo x | T=5; { T=6; } | cat; T=7 & wait; X=$(T=8); T=9 true; show $T; { T=2; }; show $T",
    "show a \\ \n true --lost; show b \\\n# a comment\n true --lost",
    "f() { local T=$1 U; U=2; declare V=3; W=4; }; T=1; U=1; V=1; f 9; show $T $U $V $W",
    "f() { [ $1 = a ] && return; R=late; }; R=early; f a; show $R; f b; show $R\n"
    "big() { if [ $1 -gt 8 ]; then return 0; fi; return 1; }; big 4 && S=big || S=small; show $S",
    "A=; for n in a b skip c stop d; do [ $n = skip ] && continue\n"
    '[ $n = stop ] && break; A="$A --$n"; done\n'
    "show $A $n; N=0; while [ $N -lt 3 ]; do ((N++)); let M=N*2 K=M+1; done; show $N $M $K",
    'G=0,1,2; IFS=, read -ra D <<< "$G"; show ${#D[@]} $G; read a b <<< "1 2 3"; show "$a" "$b"\n'
    "IFS=,; L=($G); unset IFS; show ${#L[@]}",
    'set -- a b c d; shift 3; show $1 $#; declare -i N=2*3; export "Q=1"; show $N $Q',
    "export -f show; A=1; export B=2; C=3 bash -c 'show ${A:-unset} $B $C $1; B=9' name first\n"
    "show $B ${C:-gone}",
    'M=llama-70B; [[ $M =~ "70B" ]] && show big; [[ 12 =~ ^[0-9]+$ ]] && show n\n'
    "f() { (return; show x); }; f",
    "export -f show; set -a; A=1; set +e; env B=2 bash -c 'show $A $B'",
    'f() { echo --a $1; echo skipped >&2; [ $1 = 2 ] && echo -n --b; echo c; }; show $(f 2) "$(f 3)"',
    "printf -v P '%s ' --a 1; show $P \"$(printf -- '--%s=%d\\n' a 1 b 2)\" \"$(echo x; echo y >&2)\"",
    "A=(1 2 3); A[0]=4; I=1; A[$I+1]=5; A[3]=6; show ${A[@]}",
    'set -- -t 4 -v -p8 rest; while getopts "t:p:v" o; do case $o in t) T=$OPTARG;; p) P=$OPTARG;; v) V=on;; '
    "esac; done; shift $((OPTIND - 1)); show $T $P $V $1",
]


def by_bash(script):
    prelude = "show() { printf '%s\\0' \"$@\"; printf '\\1'; }\n"
    done = subprocess.run(
        ["bash", "-fc", prelude + script], capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}
    )
    return [call.split("\0")[:-1] for call in done.stdout.split("\1")[:-1]]


def by_us(script, **keywords):
    calls = read_script(script, "test.sh", **keywords).calls
    return [list(map(readable, call.words[1:])) for call in calls if call.words[:1] == ["show"]]


@pytest.mark.parametrize("script", SCRIPTS)
def test_commands_get_the_words_that_bash_gives_them(script):
    expected = by_bash(script)
    assert expected
    assert by_us(script) == expected


PIECES = [
    "a",
    "--b=",
    "$S.",
    "${S}",
    '"$S"',
    "${E}",
    '"$E"',
    "' c '",
    "\\ ",
    '"${A[@]}"',
    "${A[@]}",
    '"${A[*]}"',
]
PIECES += ["${U:-d e}", '"${U:-d e}"', "$((N + 1))", "${#A[@]}", " ", " \\\n ", '"${NONE[@]}"', "${E:+x}"]


@given(st.lists(st.sampled_from(PIECES), max_size=8))
def test_any_mix_of_quoting_and_expansion_matches_bash(pieces):
    script = f"S=' p  q'; E=; N=2; A=(x 'y z'); NONE=(); show first {''.join(pieces)} last"
    assert by_us(script) == by_bash(script)


def test_nothing_is_run(tmp_path):
    target = tmp_path / "made"
    script = f"touch {target}; A=$(touch {target}); B=`touch {target}`; echo x > {target}; show $A"
    assert by_us(script) == [["$A"]]
    assert not target.exists()


def test_unknown_values_keep_the_name_to_ask_for():
    assert by_us("N=$(nproc); M=$((N * 2)); show $M $HOME/x") == [["$N", "$HOME/x"]]
    assert by_us("N=$(nproc); show $((N * 2)) $1", pinned={"N": "3", "1": "big"}) == [["6", "big"]]


def test_an_undecided_branch_leaves_only_its_own_words_in_doubt():
    script = 'MODE=$(cat mode); A="--keep 1"; if [ "$MODE" = x ]; then A="$A --extra"; fi; show $A'
    assert by_us(script) == [["--keep", "1", "--extra$MODE"]]


def test_a_return_that_may_be_taken_leaves_what_follows_in_doubt():
    start = "M=$(cat mode); T=1; f() { [ $M = a ] && return"
    assert by_us(f"{start}; T=2; }}; f; U=3; show $T $U") == [["2$M", "1$M", "3"]]
    assert by_us(f"{start} 1; T=2; }}; f; show $T") == [["2"]]  # a guard against failure


def test_code_handed_to_another_shell_is_followed():
    assert by_us('C="show 1 \\$((1+1))"; srun -N 2 bash -lc "$C"') == [["1", "2"]]
    assert by_us('xpk workload create --command "show here"') == [["here"]]
    assert by_us("source lib.sh; show $X", include={"lib.sh": "X=7"}.get) == [["7"]]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('a\nb "open\nc', 'line 2: the closing " is missing'),
        ("if true; then a", "the closing fi is missing"),
        ("A=(1 2\n", "the array A has no closing"),
        ("a\nfi", "line 2: this fi belongs to nothing"),
        ("$(" * 100, "limit of 40 levels"),
        pytest.param("a;" * 50_000, "10,000 commands", id="long"),
        ("f() { f; }; f", "limit of 12"),
        ("A=xx\n" + 'A="$A$A"\n' * 60, "expands past the limit"),
        ("A=(x)\n" + 'A+=("${A[@]}")\n' * 60, "expands past the limit"),
    ],
)
def test_broken_and_oversized_scripts_are_refused(script, message):
    with pytest.raises(InputError, match=message):
        read_script(script, "test.sh")


TOKENS = re.split(
    r"\s+",
    r"""if then elif else fi case in esac for do done while function let eval source read unset shift expr
    echo bash -c [ ] [[ ]] ( ) (( )) { } ${ $( $(( ` ' " \ ; ;; & && || | < << > EOF # ! = += A $A ${A[@]}
    :- % ## @ * 0 7 -eq / ** - ²""",
)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*TOKENS, " ", " ", " ", "\n"]), max_size=25))
def test_any_text_is_read_or_refused_in_words(tokens):
    for joiner in ("", " "):
        with suppress(InputError):
            calls = read_script(joiner.join(tokens), "test.sh").calls
            assert all(isinstance(word, str) for call in calls for word in call.words)
