//! Finding the highest rate that keeps p99 under a bound.

use anyhow::bail;

use super::plan::Plan;
use super::schedule::Load;
use super::{Stage, run};
use crate::report::{Run, Search, figures};

/// It stops once the rates that held and did not are this close.
const PRECISION: f64 = 1.05;
const LEAST_RATE: f64 = 10.0;
/// A rate that the brokers fall behind is not held, even if the run was too short for p99 to show it.
const HELD_SHARE: f64 = 0.95;
const PATIENCE_SECONDS: f64 = 5.0;

/// Doubles or halves the plan's rate, then closes in.
pub async fn search(stage: &Stage<'_>, plan: &Plan) -> anyhow::Result<(Vec<Run>, Search)> {
    let (mut plan, mut runs, mut search) = (
        Plan { patience_seconds: plan.patience_seconds.min(PATIENCE_SECONDS), ..plan.clone() },
        vec![],
        Search::default(),
    );
    let (mut held, mut missed) = (None::<f64>, None::<f64>);
    while !stage.stop.is_set() {
        let (Load::Constant { rate } | Load::Poisson { rate } | Load::Bursts { rate, .. }) = &mut plan.load else {
            bail!("a search needs a constant, Poisson or burst load");
        };
        *rate = match (held, missed) {
            (None, None) => *rate,
            (Some(held), None) => held * 2.0,
            (None, Some(missed)) if missed >= 2.0 * LEAST_RATE => missed / 2.0,
            (Some(held), Some(missed)) if missed > held * PRECISION + 1.0 => (held * missed).sqrt(),
            _ => break,
        }
        .round()
        .max(1.0);
        let rate = *rate;
        stage.host.announce(&plan, &format!("trying {} messages/s", figures::whole(rate)));
        let whole = |step: Run| match &step.ended_early {
            Some(cause) if !runs.is_empty() => bail!("{cause}"),
            _ => Ok(step),
        };
        let step = match run(stage, &plan).await.and_then(whole) {
            Err(cause) if !runs.is_empty() => {
                search.cut_short = Some(format!(
                    "The search ended at {} messages/s, so the limit may be higher: {cause:#}.",
                    figures::whole(rate)
                ));
                break;
            }
            step => step?,
        };
        let keeps_up = step.sends.unfinished == 0
            && step.messages_per_second >= HELD_SHARE * rate - 2.0 * (rate / step.seconds).sqrt();
        let holds = keeps_up && step.ended_early.is_none() && step.missed.is_empty() && step.failures.is_empty();
        let p99 = step.worst_p99_ms().map_or("unknown".into(), figures::millis);
        stage.host.announce(&plan, &format!("p99 {p99}: {}", if holds { "held" } else { "not held" }));
        *if holds { &mut held } else { &mut missed } = Some(rate);
        search.held.push(holds);
        // A violation ends it, and overload does not.
        let is_violation = step.failures.len() > usize::from(step.sends.unfinished > 0);
        runs.push(step);
        if is_violation || runs[0].ended_early.is_some() {
            break;
        }
    }
    Ok((runs, search))
}
