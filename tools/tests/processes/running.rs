//! A `ringwake` command, as a user runs it.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::BINARY;

pub struct Running(Child, BufReader<std::io::PipeReader>);

impl Running {
    pub fn start(directory: &Path, arguments: &str) -> Self {
        let (output, input) = std::io::pipe().unwrap();
        let mut command = Command::new(BINARY);
        command
            .args(arguments.split(' '))
            .current_dir(directory)
            .stdin(Stdio::null())
            .stdout(input.try_clone().unwrap())
            .stderr(input);
        Self(command.spawn().unwrap(), BufReader::new(output))
    }

    pub fn until(mut self, expected: &str) -> Self {
        let mut printed = String::new();
        while !printed.contains(expected) {
            assert!(self.1.read_line(&mut printed).unwrap() > 0, "it ended without {expected:?}:\n{printed}");
        }
        self
    }

    pub fn interrupt(self) -> (bool, String) {
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
        self.finish()
    }

    /// Whether it succeeded, and the rest of what it printed.
    pub fn finish(mut self) -> (bool, String) {
        let mut printed = String::new();
        self.1.read_to_string(&mut printed).unwrap();
        (self.0.wait().unwrap().success(), printed)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _already_ended = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let came_true = (0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        condition()
    });
    assert!(came_true, "this never came true: {what}");
}

pub fn assert_refused(directory: &Path, arguments: &str, expected: &str) {
    let (succeeded, printed) = Running::start(directory, arguments).finish();
    assert!(!succeeded && printed.contains(expected), "{arguments}: {printed}");
}
