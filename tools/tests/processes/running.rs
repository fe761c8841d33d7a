//! A `ringwake` command, as a user runs it.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ringwake::local_cluster::LocalCluster;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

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

/// Commands on one cluster.
pub struct Operator<'a> {
    pub directory: &'a Path,
    servers: String,
}

impl<'a> Operator<'a> {
    pub fn new(directory: &'a Path, cluster: &LocalCluster) -> Self {
        Self { directory, servers: cluster.bootstrap_servers() }
    }

    /// For the commands that need no cluster.
    pub fn offline(directory: &'a Path) -> Self {
        Self { directory, servers: String::new() }
    }

    pub fn start(&self, arguments: &str) -> Running {
        Running::start(self.directory, &format!("{arguments} --bootstrap-server {}", self.servers))
    }

    /// The exit code, standard output and standard error.
    pub fn feed(&self, arguments: &str, input: &[u8]) -> (i32, String, String) {
        let mut command = Command::new(BINARY);
        command.args(arguments.split(' ')).env("RINGWAKE_BOOTSTRAP_SERVER", &self.servers).current_dir(self.directory);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _it_may_stop_reading = child.stdin.take().unwrap().write_all(input);
        let (output, text) = (child.wait_with_output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    pub fn produce(&self, arguments: &str, lines: &str) {
        assert_eq!(self.feed(&format!("produce {arguments}"), lines.as_bytes()), (0, String::new(), String::new()));
    }

    pub fn run(&self, arguments: &str) -> String {
        let (code, printed, remarks) = self.feed(arguments, &[]);
        assert_eq!(code, 0, "{arguments}: {printed}{remarks}");
        printed
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"))).unwrap()
    }

    pub fn refused(&self, arguments: &str, expected_code: i32, cause: &str) {
        let (code, printed, remarks) = self.feed(arguments, &[]);
        assert!(
            code == expected_code && format!("{printed}{remarks}").contains(cause),
            "{arguments}: {code} {printed}{remarks}"
        );
    }

    /// One field of each of the topic's partitions.
    pub fn column(&self, topic: &str, field: &str) -> Value {
        self.json(&format!("topic describe {topic}"))["partitions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row[field].clone())
            .collect()
    }
}
