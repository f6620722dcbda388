// SPDX-License-Identifier: GPL-2.0 OR MIT

//! CQ moderation.

use crate::user::*;

const PERIOD: u64 = 500_000;

fn moderate(end: &End, count: u16, period: u64) {
    let period = (period / 1000) as u16;
    end.node
        .run(with!(ModerateCq {
            cq: end.cq.number,
            count,
            period
        }))
        .unwrap();
}

/// Completes that many writes, lets `time` pass, and returns the number of completion events.
fn events_after(a: &End, b: &End, writes: usize, time: u64) -> usize {
    (0..writes).for_each(|_| a.write_to(b, 8));
    a.node.subnet.run_for(time);
    assert_eq!(a.cq.poll().len(), writes, "a CQE is never held back");
    a.node.event_queues[1].drain::<Event>().len()
}

#[test]
fn an_event_waits_for_the_count_or_the_period_whichever_comes_first() {
    let (a, b) = pair(QpType::Rc);
    let arm = || a.cq.queue.increment(Word::ArmAny);
    moderate(&a, 4, PERIOD);
    assert_eq!(events_after(&a, &b, 9, SECOND), 0, "it is not armed");
    arm();
    assert_eq!(
        [3, 1, 9].map(|writes| events_after(&a, &b, writes, 1)),
        [0, 1, 0]
    );
    // The first period would end within this one.
    arm();
    assert_eq!(events_after(&a, &b, 1, PERIOD - 1), 0);
    assert_eq!(events_after(&a, &b, 1, 1), 1);

    moderate(&a, 0, PERIOD);
    arm();
    assert_eq!(
        [(200, 1), (0, PERIOD)].map(|(writes, time)| events_after(&a, &b, writes, time)),
        [0, 1]
    );
    for (count, period) in [(1, PERIOD), (4, 0)] {
        moderate(&a, count, period);
        arm();
        assert_eq!(events_after(&a, &b, 1, 0), 1);
    }
}

#[test]
fn an_error_or_a_new_setting_releases_the_event() {
    let (a, b) = pair(QpType::Rc);
    moderate(&a, 4, PERIOD);
    a.cq.queue.increment(Word::ArmAny);
    assert_eq!(events_after(&a, &b, 1, 0), 0);
    moderate(&a, 8, PERIOD);
    assert_eq!(events_after(&a, &b, 0, 0), 1);
    a.cq.queue.increment(Word::ArmSolicited);
    a.fault("complete owner=any");
    assert_eq!(events_after(&a, &b, 1, 0), 1);
}
