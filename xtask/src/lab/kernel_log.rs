//! The guest kernel's log, with the level of each message.

use anyhow::{Context, Result, ensure};

/// The level of `KERN_WARNING`; lower numbers are worse.
const WARNING: u8 = 4;

/// The last message of the boot, before which no driver under test is loaded.
const END_OF_BOOT: &str = "Run /init as init process";
/// Warnings that say only that the host was busy.
const SLOW_HOST: &[&str] = &["hrtimer: interrupt took", "clocksource: ", "sched: DL replenish"];

/// One line of the log.
pub struct Message {
    /// From 0 (emergency) to 7 (debug).
    pub level: u8,
    /// The text after the time stamp.
    pub text: String,
}

/// The log from boot onwards.
pub struct KernelLog {
    /// Its lines, oldest first.
    pub messages: Vec<Message>,
}

impl KernelLog {
    /// Parses the output of `dmesg --raw`.
    pub fn parse(raw: &str) -> Result<Self> {
        let message = |line: &str| {
            let (priority, rest) = line.strip_prefix('<')?.split_once('>')?;
            Some(Message {
                level: (priority.parse::<u32>().ok()? % 8) as u8,
                text: rest.split_once("] ")?.1.to_owned(),
            })
        };
        let mut messages = Vec::<Message>::new();
        for line in raw.lines() {
            // The later lines of a message have no level and no time stamp.
            let later = || Some(Message { level: messages.last()?.level, text: line.to_owned() });
            let parsed = message(line).or_else(later);
            messages.push(parsed.with_context(|| format!("not a kernel message: {line}"))?);
        }
        Ok(Self { messages })
    }

    /// Fails on any warning or worse since the boot, and on a driver's failure at any level, unless
    /// the message contains one of `allowed`.
    pub fn ensure_clean(&self, allowed: &[&str]) -> Result<()> {
        let boot = self.messages.iter().position(|m| m.text == END_OF_BOOT);
        let complaints: Vec<_> = self.messages[boot.unwrap_or(0)..]
            .iter()
            .filter(|message| message.is_complaint())
            .map(|message| message.text.as_str())
            .filter(|text| !allowed.iter().chain(SLOW_HOST).any(|part| text.contains(part)))
            .collect();
        ensure!(complaints.is_empty(), "the kernel complained:\n{}", complaints.join("\n"));
        Ok(())
    }
}

impl Message {
    fn is_complaint(&self) -> bool {
        let text = self.text.to_lowercase();
        self.level <= WARNING || (text.contains("mlx5") && text.contains("fail"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_clean(raw: &str, allowed: &[&str]) -> bool {
        KernelLog::parse(raw).unwrap().ensure_clean(allowed).is_ok()
    }

    #[test]
    fn warnings_and_driver_failures_are_complaints() {
        assert!(is_clean("<6>[    1.5] mlx5_core: Link up\n", &[]));
        assert!(!is_clean("<4>[    1.5] odd clock\n", &[]));
        assert!(!is_clean("<6>[    1.5] mlx5_core: Failed to start\n", &[]));
        assert!(is_clean("<4>[    1.5] odd clock\n", &["clock"]));
    }

    #[test]
    fn each_line_of_a_message_has_its_level() {
        assert!(is_clean("<6>[    1.5] \n\nnews\n", &[]));
        assert!(!is_clean("<4>[    1.5] odd clock\nodd lock\n", &["clock"]));
        assert!(KernelLog::parse("dmesg: not found\n").is_err());
    }
}
