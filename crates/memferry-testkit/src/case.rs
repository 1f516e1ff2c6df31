//! The test runner.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{RwLock, mpsc};
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::namespaces;
use crate::rdma::{self, Card, Machine};

const CASE_VARIABLE: &str = "MEMFERRY_TEST_CASE";
/// A case that runs longer than this counts as hung. No healthy case comes near it, except on an emulated
/// processor.
const TIME_LIMIT: Duration = Duration::from_secs(180);

fn is_in_guest() -> bool {
    std::env::var_os("MEMFERRY_TEST_IN_GUEST").is_some()
}

fn is_emulated() -> bool {
    is_in_guest() || std::env::var_os("MEMFERRY_TEST_EMULATED").is_some()
}

/// The CUDA driver that a case runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gpu {
    /// No driver can be loaded.
    Absent,
    /// The simulated driver.
    Simulated,
    /// The machine's own driver. The case is skipped where there is no GPU.
    Real,
}

/// One test. It fails by panicking.
pub struct Case {
    name: String,
    gpu: Gpu,
    environment: Vec<(&'static str, OsString)>,
    alone: bool,
    isolated: bool,
    /// The NICs of its simulated machine, if it runs on one.
    cards: Option<Vec<Card>>,
    missing: Option<String>,
    body: Box<dyn FnOnce() + Send>,
}

impl Case {
    /// A case whose name is prefixed with `host::`, `sim::` or `gpu::`.
    pub fn new(gpu: Gpu, name: &str, body: impl FnOnce() + Send + 'static) -> Self {
        let prefix = match gpu {
            Gpu::Absent => "host",
            Gpu::Simulated => "sim",
            Gpu::Real => "gpu",
        };
        Self {
            name: format!("{prefix}::{name}"),
            gpu,
            environment: Vec::new(),
            alone: false,
            isolated: false,
            cards: None,
            missing: None,
            body: Box::new(body),
        }
    }

    /// Sets an environment variable in the case's processes.
    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.environment.push((name, value.into()));
        self
    }

    /// Keeps other cases off the real GPU while this one runs, for a case that measures the whole GPU.
    pub fn alone(self) -> Self {
        Self { alone: self.gpu == Gpu::Real, ..self }
    }

    /// Runs the case in its own user and network namespaces, within which it may create more. The case is
    /// skipped where that is not possible.
    pub fn isolated(self) -> Self {
        Self { isolated: true, ..self }
    }

    /// Skips the case unless the file exists. `package` names what provides it.
    pub fn needs(self, file: impl AsRef<Path>, package: &str) -> Self {
        let file = file.as_ref();
        self.only_if(file.exists(), &format!("it needs {}, from {package}", file.display()))
    }

    /// Skips the case, with this reason, unless `can_run` is true.
    pub fn only_if(self, can_run: bool, reason: &str) -> Self {
        Self { missing: self.missing.or((!can_run).then(|| reason.to_owned())), ..self }
    }

    /// Runs the case on the RDMA devices that `MEMFERRY_TEST_RDMA` lists, or else on two simulated InfiniBand NICs.
    pub fn on_rdma(self) -> Self {
        match rdma::listed_devices() {
            Some(_) => self.on_listed_rdma(),
            None => self.on_simulated_rdma([0, 1].map(Card::infiniband)),
        }
    }

    /// Runs the case on the RDMA devices that `MEMFERRY_TEST_RDMA` lists, and skips it if there are none.
    ///
    /// `MEMFERRY_TEST_UCX_TLS` gives it a `UCX_TLS`.
    pub fn on_listed_rdma(mut self) -> Self {
        self.environment.extend(std::env::var_os("MEMFERRY_TEST_UCX_TLS").map(|list| ("UCX_TLS", list)));
        let devices = rdma::listed_devices();
        self.only_if(devices.is_some(), "it needs MEMFERRY_TEST_RDMA, or scripts/test_rdma.sh")
            .env("MEMFERRY_NET_DEVICES", format!("lo,{}", devices.unwrap_or_default()))
    }

    /// Runs the case on a simulated machine that has these NICs, and to which it can [add more](rdma::plug).
    pub fn on_simulated_rdma(self, cards: impl Into<Vec<Card>>) -> Self {
        let cards = cards.into();
        let devices = cards.iter().fold("lo".to_owned(), |list, card| format!("{list},{}", card.name()));
        Self { cards: Some(cards), ..self }
            .only_if(!is_in_guest(), "it needs no emulated machine")
            .env("MEMFERRY_NET_DEVICES", devices)
    }

    /// Runs the case only in the guest of `scripts/test_rdma.sh`, because it needs Soft-RoCE or changes the
    /// machine's devices.
    pub fn in_guest(self) -> Self {
        self.only_if(is_in_guest(), "it runs in the guest of scripts/test_rdma.sh").on_listed_rdma()
    }

    fn run_in_child(&self) -> Result<Completion, Failed> {
        if let Some(reason) = &self.missing {
            return Ok(Completion::ignored_with(reason));
        }
        static GPU_LOCK: RwLock<()> = RwLock::new(());
        let _turn = if self.alone { (Some(GPU_LOCK.write()), None) } else { (None, Some(GPU_LOCK.read())) };
        let mut command = Command::new(std::env::current_exe()?);
        if self.isolated {
            if let Some(obstacle) = namespaces::obstacle() {
                return Ok(Completion::ignored_with(obstacle));
            }
            command = namespaces::isolating_command();
            command.arg(std::env::current_exe()?);
        }
        crate::clear_settings(&mut command);
        if self.isolated {
            // Turn RDMA off, because the host's RDMA NICs are visible from any network namespace.
            command.env_remove("MEMFERRY_NET_DEVICES").env("UCX_TLS", "^rc");
        }
        match self.gpu {
            Gpu::Absent => command.env("MEMFERRY_CUDA_LIBRARY", "no-such-driver.so"),
            Gpu::Simulated => {
                command.env("MEMFERRY_CUDA_LIBRARY", crate::sim::library()).env_remove("CUDA_VISIBLE_DEVICES")
            }
            Gpu::Real if Path::new("/dev/nvidiactl").exists() => command.env_remove("MEMFERRY_CUDA_LIBRARY"),
            Gpu::Real => return Ok(Completion::ignored_with("this machine has no NVIDIA GPU")),
        };
        let machine = self.cards.as_deref().map(Machine::start).transpose()?;
        command.envs(machine.iter().flat_map(Machine::environment));
        let (mut reader, writer) = std::io::pipe()?;
        command.env(CASE_VARIABLE, &self.name).envs(self.environment.iter().cloned()).process_group(0);
        let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        drop(command);

        let (sender, output) = mpsc::channel();
        std::thread::spawn(move || {
            let mut text = Vec::new();
            let _ = reader.read_to_end(&mut text);
            let _ = sender.send(String::from_utf8_lossy(&text).into_owned());
        });
        let output =
            output.recv_timeout(TIME_LIMIT * if is_emulated() { 4 } else { 1 }).unwrap_or_else(|_| {
                let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                format!("{}the case hung", output.recv().unwrap_or_default())
            });
        let status = child.wait()?;
        if status.success() { Ok(Completion::Completed) } else { Err(format!("{output}\n{status}").into()) }
    }
}

/// The `main` of a test binary. It takes the usual arguments of `cargo test`.
pub fn run(cases: Vec<Case>) -> ExitCode {
    if let Ok(name) = std::env::var(CASE_VARIABLE) {
        let case = cases.into_iter().find(|case| case.name == name).expect("the case exists");
        // A panic on any thread, the library's own included, fails the case.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort();
        }));
        if case.isolated {
            namespaces::ip("link set lo up");
        }
        (case.body)();
        return ExitCode::SUCCESS;
    }
    let trials =
        cases.into_iter().map(|case| Trial::ignorable_test(case.name.clone(), move || case.run_in_child()));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
