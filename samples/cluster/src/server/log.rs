// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The lines that the user is to see, on their way to the clients.

use std::collections::VecDeque;

/// How many lines of the log wait for a client. Older ones are dropped, and counted.
const LOG_LINES: usize = 100_000;
/// How many of them go into one reply.
const REPLY_LINES: usize = 1000;

/// Each client gets the lines that come while it is connected, and those
/// that no client has had.
#[derive(Default)]
pub struct Log {
    lines: VecDeque<String>,
    dropped: usize,
    /// Where a new client starts.
    pub shown: usize,
}

impl Log {
    pub fn push(&mut self, line: String) {
        if self.lines.len() == LOG_LINES {
            self.lines.pop_front();
            self.dropped += 1;
        }
        self.lines.push_back(line);
    }

    pub fn take(&mut self, cursor: &mut usize) -> Vec<String> {
        let missed = self.dropped.saturating_sub(*cursor);
        *cursor += missed;
        let new = self.lines.range(*cursor - self.dropped..).take(REPLY_LINES);
        *cursor += new.len();
        self.shown = self.shown.max(*cursor);
        let gap = (missed > 0).then(|| format!("ferro: {missed} lines of the log were dropped"));
        gap.into_iter().chain(new.cloned()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_falls_behind_is_told_what_it_missed() {
        let (mut log, mut cursor) = (Log::default(), 0);
        (0..LOG_LINES + 5).for_each(|number| log.push(number.to_string()));
        let lines = log.take(&mut cursor);
        assert_eq!(lines[..2], ["ferro: 5 lines of the log were dropped", "5"]);
        assert_eq!(log.take(&mut cursor)[0], (5 + REPLY_LINES).to_string());
        assert_eq!(log.shown, cursor);
    }
}
