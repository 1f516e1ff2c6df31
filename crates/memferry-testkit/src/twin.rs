//! A second process that runs the same case, and a channel to it that does not involve memferry.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};

const SECOND_VARIABLE: &str = "MEMFERRY_TEST_SECOND";

/// The other process of a case. In the first process, dropping it checks that the second one passed.
pub struct Twin {
    /// Whether this is the process that started the other.
    pub first: bool,
    channel: UnixStream,
    child: Option<Child>,
}

impl Twin {
    /// Starts the second process or, in that one, joins the first.
    pub fn start() -> Self {
        if std::env::var_os(SECOND_VARIABLE).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let channel = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
            return Self { first: false, channel, child: None };
        }
        let (channel, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        let child = command.env(SECOND_VARIABLE, "1").stdin(OwnedFd::from(theirs)).spawn().unwrap();
        Self { first: true, channel, child: Some(child) }
    }

    /// Two ends in this process, for two threads.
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

    /// Gives a few bytes, and takes the other's.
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

    /// For the second process: does nothing until it is killed.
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

    /// Lets a stopped process go on.
    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().expect("only the first process signals"))
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let status = child.wait().unwrap();
            assert!(status.success(), "the second process failed: {status}");
        }
    }
}
