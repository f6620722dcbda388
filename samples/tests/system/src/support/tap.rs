// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reads the Test Anything Protocol, and the kernel's nested form of it.

use crate::harness::Outcome;

/// The results at one level of indentation. A failure carries the lines since the result before
/// it, and the comments up to the next.
pub fn parse(report: &str, indent: &str) -> Vec<(String, Outcome)> {
    let mut results: Vec<(String, Outcome)> = Vec::new();
    let mut context = String::new();
    for line in report.lines() {
        let Some((name, mut outcome)) = line.strip_prefix(indent).and_then(result) else {
            context.extend([line.trim(), "\n"]);
            if let Some((_, Outcome::Failed(details))) = results.last_mut() {
                details.extend([line.trim(), "\n"]);
            }
            continue;
        };
        let after_failure = matches!(results.last(), Some((_, Outcome::Failed(_))));
        if let (Outcome::Failed(details), false) = (&mut outcome, after_failure) {
            details.push_str(&context);
        }
        context.clear();
        results.push((name.into(), outcome));
    }
    results
}

fn result(line: &str) -> Option<(&str, Outcome)> {
    let passed = line.strip_prefix("ok ");
    let (_number, rest) = passed.or(line.strip_prefix("not ok "))?.split_once(' ')?;
    let rest = rest.strip_prefix("- ").unwrap_or(rest);
    let (name, directive) = rest.split_once(" # ").unwrap_or((rest, ""));
    let outcome = match (passed, directive.strip_prefix("SKIP")) {
        (None, _) => Outcome::Failed(String::new()),
        (_, Some(reason)) => Outcome::Skipped(reason.trim().into()),
        (_, None) => Outcome::Passed,
    };
    Some((name, outcome))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_skip_is_not_a_pass() {
        let report = "ok 1 - a\nok 2 - b # SKIP no XRC\n# before\nnot ok 3 - c\n# after\n";
        let expected = [
            ("a".to_owned(), Outcome::Passed),
            ("b".to_owned(), Outcome::Skipped("no XRC".into())),
            (
                "c".to_owned(),
                Outcome::Failed("# before\n# after\n".into()),
            ),
        ];
        assert_eq!(parse(report, ""), expected);
    }

    #[test]
    fn levels_are_kept_apart() {
        let report = "    ok 1 case\nok 1 suite\n";
        assert_eq!(
            parse(report, "    "),
            [("case".to_owned(), Outcome::Passed)]
        );
        assert_eq!(parse(report, ""), [("suite".to_owned(), Outcome::Passed)]);
    }
}
