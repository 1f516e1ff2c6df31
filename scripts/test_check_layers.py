"""Runs the check of layers on small crates, each of which breaks one rule or only seems to."""

from pathlib import Path
from tempfile import mkdtemp

from check_layers import Rules, violations

RULES = Rules("low left|right high", sole_users={"driver": "low"})
LIB = "mod low; mod left; mod right; mod high; pub use high::{Top, inner::Deep}; pub use low::Bottom;"
UPWARD = "`left` imports `high`, which is not below it"

UPWARD_IMPORTS = [
    ("left.rs", "use crate::high::Top;"),
    ("left.rs", "fn f() { crate::high::g::<u8>(); }"),
    ("left.rs", "macro_rules! m { () => { $crate::high::g() }; }"),
    ("left.rs", "use crate::{low::{A, B as C}, high as h,};"),
    ("left.rs", "use {crate::high::Top, std::fmt};"),
    ("left.rs", "use crate::Top;"),
    ("left.rs", "use crate::{Bottom, Deep};"),
    ("left.rs", "use super::high;"),
    ("left.rs", "use self::super::Top;"),
    ("left/mod.rs", "use super::high::Top;"),
    ("left/part.rs", "use super::super::high::Top;"),
    ("left/part.rs", "use super::{Own, super::high};"),
    ("left.rs", "mod tests { use super::super::high; }"),
    ("left.rs", "mod tests { fn f() {} } use super::high;"),
    ("left.rs", 'const URL: &str = "a://b"; use crate::high;'),
    ("left.rs", """fn f<'a>(_: &'a u8) { g('"', '{'); crate::high::g("'"); }"""),
]

OTHER_VIOLATIONS = [
    ("left.rs", "use crate::right::A;", ":1: `left` imports `right`"),
    ("right.rs", "use crate::left::A;", ":1: `right` imports `left`"),
    ("left.rs", '/* a\nb */ const A: &str = "c\nd";\nuse crate::high;', f":4: {UPWARD}"),
    ("left.rs", "use crate::*;", ":1: cannot tell the layer of `*`"),
    ("left.rs", "use crate::{self as root};", ":1: cannot tell the layer of `crate`"),
    ("left.rs", "use crate::Unknown;", ":1: cannot tell the layer of `Unknown`"),
    ("new/mod.rs", "", ": `new` has no layer"),
    ("high.rs", "fn f() { driver::call(); }", ":1: only `low` may name `driver`"),
    ("lib.rs", "pub use driver::Handle;", ":1: only `low` may name `driver`"),
]

ALLOWED = [
    ("high.rs", "use crate::{left::A, low, right::B};"),
    ("left.rs", "use crate::{Bottom, left::Own, low::high}; pub(crate) fn f() {}"),
    ("left/part.rs", "use super::high; pub(super) fn f() {}"),
    ("left.rs", "mod tests { use super::*; use super::high; }"),
    ("left.rs", "// crate::high\n/// [`crate::Top`] and driver\n/* crate::high\n*/"),
    ("left.rs", r'const A: [&str; 2] = ["\" crate::high", r#"" crate::high"#];'),
    ("low/part.rs", "use driver::Handle;"),
]


def check(folder: Path, file: str, code: str) -> list[str]:
    """The messages for a new crate that has `LIB` and this one file."""
    root = Path(mkdtemp(dir=folder))
    (root / "lib.rs").write_text(LIB)
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(code)
    return [message.removeprefix(f"{root}/") for message in violations(root, RULES)]


def test_finds_upward_imports(tmp_path: Path) -> None:
    for file, code in UPWARD_IMPORTS:
        assert check(tmp_path, file, code) == [f"{file}:1: {UPWARD}"], code


def test_finds_other_violations(tmp_path: Path) -> None:
    for file, code, complaint in OTHER_VIOLATIONS:
        messages = check(tmp_path, file, code)
        assert len(messages) == 1 and messages[0].startswith(file + complaint), code


def test_accepts_what_only_looks_like_a_violation(tmp_path: Path) -> None:
    for file, code in ALLOWED:
        assert check(tmp_path, file, code) == [], code
