//! A second process that runs the same case, and a channel to it that does not involve memferry.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc;

use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

const SECOND_VARIABLE: &str = "MEMFERRY_TEST_SECOND";

/// The namespaces that the second process does not share with the first. The case must be isolated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as Linux names them")]
pub struct Apart {
    pub pid: bool,
    pub ipc: bool,
    pub mount: bool,
    /// Separate network namespaces are joined by a veth pair.
    pub network: bool,
}

/// The other process of a case. In the first process, dropping it checks that the second one passed.
pub struct Twin {
    /// Whether this is the process that started the other.
    pub first: bool,
    channel: UnixStream,
    child: Option<Child>,
}

impl Twin {
    /// In the first process, starts the second. In the second, connects to the first.
    pub fn start() -> Self {
        Self::start_apart(Apart::default(), &[])
    }

    /// Like `start`, but gives the second process its own namespaces and environment variables.
    pub fn start_apart(apart: Apart, environment: &[(&str, &str)]) -> Self {
        let twin = if std::env::var_os(SECOND_VARIABLE).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let channel = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
            Self { first: false, channel, child: None }
        } else {
            let (channel, theirs) = UnixStream::pair().unwrap();
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(std::env::args_os().skip(1));
            command.env(SECOND_VARIABLE, "1").envs(environment.iter().copied()).stdin(OwnedFd::from(theirs));
            Self { first: true, channel, child: Some(spawn_apart(command, apart)) }
        };
        if apart.network {
            crate::namespaces::lay_cable(&twin);
        }
        twin
    }

    /// Both ends of a channel within this process, for two threads.
    pub fn pair() -> [Self; 2] {
        let (first, second) = UnixStream::pair().unwrap();
        [(true, first), (false, second)].map(|(first, channel)| Self { first, channel, child: None })
    }

    /// Sends bytes to the other process.
    pub fn send(&self, bytes: &[u8]) {
        (&self.channel).write_all(&[&bytes.len().to_le_bytes(), bytes].concat()).expect("the twin is alive");
    }

    /// Waits for bytes from the other process.
    pub fn recv(&self) -> Vec<u8> {
        let mut length = [0; size_of::<usize>()];
        (&self.channel).read_exact(&mut length).expect("the twin is alive");
        let mut bytes = vec![0; usize::from_le_bytes(length)];
        (&self.channel).read_exact(&mut bytes).expect("the twin is alive");
        bytes
    }

    /// Sends a few bytes to the other process, and receives what it sent.
    pub fn exchange(&self, bytes: &[u8]) -> Vec<u8> {
        self.send(bytes);
        self.recv()
    }

    /// Returns once both processes have called it.
    pub fn meet(&self) {
        assert_eq!(self.exchange(b"meet"), b"meet", "the processes are out of step");
    }

    /// Kills the second process, and waits until it is gone.
    pub fn kill(&mut self) {
        let mut child = self.child.take().expect("only the first process kills");
        child.kill().unwrap();
        child.wait().unwrap();
    }

    /// Blocks the second process until it is killed.
    pub fn await_death(&self) -> ! {
        loop {
            std::thread::park();
        }
    }

    /// Stops the second process, and waits until it has stopped.
    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    /// Resumes the second process after `stop`.
    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().expect("only the first process signals"))
    }
}

fn spawn_apart(mut command: Command, apart: Apart) -> Child {
    let mut flags = UnshareFlags::empty();
    flags.set(UnshareFlags::NEWIPC, apart.ipc);
    // The real driver needs a `/proc` that matches its PID namespace. The simulated one needs the same `/proc`
    // as its peer.
    let has_own_proc = apart.pid && std::env::var_os("MEMFERRY_CUDA_LIBRARY").is_none();
    flags.set(UnshareFlags::NEWNS, apart.mount || has_own_proc);
    flags.set(UnshareFlags::NEWNET, apart.network);
    if !flags.is_empty() {
        // SAFETY: the child makes only system calls, and does not unshare the table of descriptors.
        unsafe {
            command.pre_exec(move || {
                unshare_unsafe(flags)?;
                if has_own_proc {
                    mount(
                        c"proc",
                        c"/proc",
                        c"proc",
                        MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
                        None,
                    )?;
                }
                Ok(())
            })
        };
    }
    if !apart.pid {
        return command.spawn().unwrap();
    }
    // Spawn from a dedicated thread that never exits. A thread that has unshared its PID namespace cannot start
    // threads, and its exit would send the second process the parent-death signal.
    let (sender, child) = mpsc::channel();
    std::thread::spawn(move || {
        // SAFETY: this does not unshare the table of descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWPID) }.unwrap();
        sender.send({ command }.spawn().unwrap()).unwrap();
        loop {
            std::thread::park();
        }
    });
    child.recv().unwrap()
}

impl Drop for Twin {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let status = child.wait().unwrap();
            assert!(status.success(), "the second process failed: {status}");
        }
    }
}
