//! Follows the dev driver's journal, to time each manager by the same clock: its last CSI call.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
    thread::sleep,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(1200);

pub(super) struct Calls {
    journal: BufReader<File>,
    line: String,
    /// The method of each call that has not ended.
    running: HashMap<u64, Value>,
}

impl Calls {
    pub(super) fn new(data_dir: &Path) -> Self {
        let journal = BufReader::new(File::open(data_dir.join("journal.jsonl")).unwrap());
        Self { journal, line: String::new(), running: HashMap::new() }
    }

    /// Waits until `count` more calls of a method have succeeded, and returns the seconds from
    /// `since` to the end of the last.
    pub(super) fn until(&mut self, method: &str, count: usize, since: SystemTime) -> f64 {
        let (began, mut left) = (Instant::now(), count);
        loop {
            self.journal.read_line(&mut self.line).unwrap();
            if !self.line.ends_with('\n') {
                assert!(began.elapsed() < PATIENCE, "{left} {method} calls never came");
                sleep(Duration::from_millis(25));
                continue;
            }
            let mut entry: Value = serde_json::from_str(&std::mem::take(&mut self.line)).unwrap();
            let call = entry["call"].as_u64().unwrap();
            if entry["event"] == "start" {
                self.running.insert(call, entry["method"].take());
            } else if self.running.remove(&call).is_some_and(|it| it == method)
                && entry["code"] == "Ok"
            {
                left -= 1;
                if left == 0 {
                    let ended =
                        UNIX_EPOCH + Duration::from_micros(entry["micros"].as_u64().unwrap());
                    return ended.duration_since(since).unwrap().as_secs_f64();
                }
            }
        }
    }
}
