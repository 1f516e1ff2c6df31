//! Help for ordinary `#[test]` functions, which share one process.

use std::ffi::OsStr;
use std::process::Command;
use std::time::{Duration, Instant};

const INSIDE_VARIABLE: &str = "MEMFERRY_TEST_OWN_PROCESS";
/// No healthy test waits nearly this long, even on a machine that is busy or emulated.
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Runs the calling test again in a new process with these environment variables, and calls `body` only there.
///
/// A process loads one CUDA driver for good, so this is how a unit test chooses its own.
pub fn in_own_process(environment: &[(&str, &OsStr)], body: impl FnOnce()) {
    if std::env::var_os(INSIDE_VARIABLE).is_some() {
        return body();
    }
    let thread = std::thread::current();
    let test = thread.name().expect("the test harness names each thread after its test");
    let mut command = Command::new(std::env::current_exe().unwrap());
    crate::clear_settings(&mut command);
    command.args([test, "--exact", "--include-ignored", "--nocapture", "--color=never"]);
    let output = command.env(INSIDE_VARIABLE, "1").envs(environment.iter().copied()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}{}", output.status);
}

/// Calls `attempt` until it gives something, and panics if it never does.
#[track_caller]
pub fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(began.elapsed() < TIME_LIMIT, "what the test waits for does not happen");
        std::thread::sleep(Duration::from_micros(20));
    }
}

/// Declares a test for each rule and each implementation of a trait.
///
/// `[rule, ..] name => run(arguments),` makes the test `name::rule`, which calls `run(arguments, rule)`. An attribute
/// before `name` applies to all of its tests.
#[macro_export]
macro_rules! suite {
    (@test [$($attribute:tt)*] $rule:ident $run:ident ($($argument:expr),*)) => {
        $($attribute)*
        #[test]
        fn $rule() {
            $run($($argument,)* super::$rule)
        }
    };
    (@module [$($rule:ident),* $(,)?] $attributes:tt $name:ident $run:ident $arguments:tt) => {
        mod $name {
            use super::*;
            $($crate::suite!(@test $attributes $rule $run $arguments);)*
        }
    };
    ($rules:tt $($(#[$attribute:meta])? $name:ident => $run:ident $arguments:tt,)*) => {
        $($crate::suite!(@module $rules [$(#[$attribute])?] $name $run $arguments);)*
    };
}
