//! What in a run is a failure, and what its reader should know.

use super::plan::{Harm, Plan};
use super::tally::Tally;
use crate::producer::Acks;
use crate::report::{Findings, MarkKind, Run, figures};

/// A thread this busy could not have done more.
const SATURATED_CORES: f64 = 0.9;
/// Timers are never exact.
const USUAL_LATENESS_MS: f64 = 1.0;

/// `read` is how reading everything back ended, unless it was cut short.
pub fn judge(run: &mut Run, tally: &Tally, read: Option<Result<(), String>>, is_compacted: bool) {
    let plan = run.plan.clone().expect("it has just run");
    let is_whole = read == Some(Ok(())) && !is_compacted;
    let (lost, damaged) =
        (is_whole.then(|| tally.audit.unread()), if plan.topic.is_none() { tally.strange } else { 0 });
    let findings = Findings { lost, damaged, ..tally.audit.findings };
    run.findings = Some(findings);
    note_gaps(run);

    let marked = |kind| run.marks.iter().filter(|mark| mark.kind == kind).count();
    let (sends, unstruck) = (run.sends, plan.faults.len() - marked(MarkKind::Fault));
    let leaders_moved = marked(MarkKind::Leader) > 0 || plan.faults.iter().any(|fault| fault.harm == Harm::Kill);
    if unstruck > 0 && run.ended_early.is_none() {
        run.missed.push(format!("The run was over before {unstruck} of its faults came."));
    }
    let may_lose = plan.acks == Acks::None || (plan.acks == Acks::Leader && leaders_moved);
    let may_repeat = !plan.idempotent && sends.retries > 0;
    let refusal = tally.first_failure.as_ref().map(ToString::to_string).unwrap_or_default();
    let allowed_by_acks = format!("which acks={} allows", plan.acks);
    let allowed_by_retries = "which retries without idempotence allow";
    let counts = [
        (lost.unwrap_or(0), "were lost".to_owned(), may_lose.then_some(allowed_by_acks.as_str())),
        (findings.duplicated, "were read twice".into(), may_repeat.then_some(allowed_by_retries)),
        (findings.reordered, "came out of order".into(), may_repeat.then_some(allowed_by_retries)),
        (damaged, "came back damaged".into(), None),
        (sends.failed, format!("could not be sent: {refusal}"), None),
        (
            if sends.failed == 0 { sends.unfinished } else { 0 },
            "were not acknowledged in time, and count as having taken until the end".into(),
            None,
        ),
    ];
    for (count, what, excuse) in counts.into_iter().filter(|(count, ..)| *count > 0) {
        match excuse {
            Some(excuse) => run.notes.push(format!("{} messages {what}, {excuse}.", figures::whole(count as f64))),
            None => run.failures.push(format!("{} messages {what}.", figures::whole(count as f64))),
        }
    }
    match read {
        Some(Err(cause)) => run.failures.push(format!("Not everything could be read back: {cause}.")),
        None => run.notes.push("Reading back was interrupted, so loss was not checked.".into()),
        Some(Ok(())) => {
            run.notes.extend(is_compacted.then(|| "The topic is compacted, so loss was not checked.".into()))
        }
    }
    run.notes.extend(
        run.ended_early.as_ref().map(|cause| format!("The run ended early, after {:.1} s: {cause}.", run.seconds)),
    );
    if plan.backlog_bytes.is_some() && run.backlog.is_none() {
        run.notes.push("The backlog had not been read when the run ended.".into());
    }
    note_generator(run);
    run.missed.extend(missed_thresholds(run, &plan));
}

/// Gives each fault the longest gap that ended after it and began before the next.
fn note_gaps(run: &mut Run) {
    const AT_ONCE_SECONDS: f64 = 0.05;
    let times: Vec<_> = run.marks.iter().filter(|mark| mark.kind == MarkKind::Fault).map(|mark| mark.second).collect();
    for mark in run.marks.iter_mut().filter(|mark| mark.kind == MarkKind::Fault) {
        let next = times
            .iter()
            .find(|next| **next > mark.second + 2.0 * AT_ONCE_SECONDS)
            .map_or(f64::MAX, |next| next - AT_ONCE_SECONDS);
        let gaps =
            run.timeline.iter().map(|interval| (interval.from_second + interval.seconds, interval.longest_gap_ms));
        mark.gap_ms = gaps
            .filter(|(end, gap_ms)| *end > mark.second && end - gap_ms / 1e3 < next)
            .map(|(_, gap_ms)| gap_ms)
            .reduce(f64::max);
    }
}

fn note_generator(run: &mut Run) {
    let p99_ms = run.acknowledgement.as_ref().or(run.end_to_end.as_ref()).map_or(f64::MAX, |latency| latency.p99_ms);
    let Some(generator) = &mut run.generator else { return };
    let note = if generator.cores >= SATURATED_CORES {
        format!(
            "The generator was the limit: its thread was {:.0}% busy. The brokers may be able to do more.",
            generator.cores * 100.0
        )
    } else if generator.late_p99_ms > USUAL_LATENESS_MS.max(p99_ms / 2.0) {
        format!(
            "The generator was the limit: it ran {} late at p99, which is part of the latencies.",
            figures::millis(generator.late_p99_ms)
        )
    } else {
        return;
    };
    generator.was_the_limit = true;
    run.notes.push(note);
}

fn missed_thresholds(run: &Run, plan: &Plan) -> Vec<String> {
    let too_slow = plan.max_p99_ms.and_then(|bound| match run.worst_p99_ms() {
        Some(p99) => (p99 > bound)
            .then(|| format!("p99 was {}, above the bound of {}.", figures::millis(p99), figures::millis(bound))),
        None => Some("There is no p99 to hold against the bound.".into()),
    });
    let too_few = plan.min_messages_per_second.filter(|least| run.messages_per_second < *least).map(|least| {
        format!(
            "The rate was {} messages/s, below the bound of {}.",
            figures::whole(run.messages_per_second),
            figures::whole(least)
        )
    });
    too_slow.into_iter().chain(too_few).collect()
}
