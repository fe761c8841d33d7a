//! Changing the settings of topics, brokers and groups.

use std::collections::BTreeSet;

use ringwake_wire::{ErrorCode, Refusal};
use serde::{Deserialize, Serialize};

use super::brokers::with_consequences;
use crate::settings::{CORDONED, Kind, MIN_ISR, Resource, Settings, UNCLEAN_ELECTION, invalid, list_items};
use crate::{Image, Record};

/// Of brokers and groups together.
const MAX_RESOURCES: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    Set(String),
    Delete,
    Append(String),
    Subtract(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alteration {
    pub resource: Resource,
    /// Whether the settings that are not named go back to their defaults.
    pub replaces_all: bool,
    pub edits: Vec<(String, Edit)>,
}

/// A lowered `min.insync.replicas` ends eligibility in the same decision, since the leader commits again at once.
pub fn alter_settings(image: &Image, alterations: &[Alteration]) -> (Vec<Record>, Vec<Result<(), Refusal>>) {
    let mut records = vec![];
    let mut alter = |Alteration { resource, replaces_all, edits }: &Alteration| {
        let before = image.settings_of(resource)?;
        let after = edited(resource, if *replaces_all { Settings::new() } else { before.clone() }, edits)?;
        let is_new = before.is_empty() && !after.is_empty() && !matches!(resource, Resource::Topic(_));
        if is_new && image.settings.len() + records.len() >= MAX_RESOURCES {
            let limit = format!("at most {MAX_RESOURCES} brokers and groups may have settings of their own");
            return Err(Refusal::new(ErrorCode::PolicyViolation, limit));
        }
        records.extend((after != *before).then(|| Record::Settings(resource.clone(), after)));
        Ok(())
    };
    let outcomes = alterations.iter().map(&mut alter).collect();
    (if records.is_empty() { records } else { with_consequences(image, records, |_, _| {}) }, outcomes)
}

/// A broker's settings that are in no table are taken as text: the broker that asks has judged their names.
pub fn edited(resource: &Resource, mut settings: Settings, edits: &[(String, Edit)]) -> Result<Settings, Refusal> {
    for (name, edit) in edits {
        let (Edit::Set(given) | Edit::Append(given) | Edit::Subtract(given)) = edit else {
            settings.remove(name);
            continue;
        };
        let (kind, default) = match (resource.setting(name), resource) {
            (_, Resource::Broker(Some(_))) if [MIN_ISR, UNCLEAN_ELECTION].contains(&name.as_str()) => {
                return Err(invalid(
                    name,
                    "all brokers must agree on it; set it for a topic or as the cluster's default",
                ));
            }
            (_, Resource::Broker(None)) if name == CORDONED => {
                return Err(Refusal::new(ErrorCode::InvalidRequest, format!("{name}: set it for one broker")));
            }
            (Some(setting), _) => (setting.kind, setting.default),
            (None, Resource::Broker(_)) => (Kind::List(&[]), ""),
            (None, _) => return Err(invalid(name, "there is no such setting")),
        };
        let check = |value: &str| kind.check(value).map_err(|cause| invalid(name, cause));
        let (current, given) = (settings.get(name).map_or(default, String::as_str), check(given)?);
        let value = match edit {
            Edit::Set(_) => given,
            _ if !matches!(kind, Kind::List(_) | Kind::Replicas) => {
                return Err(invalid(name, "only a list can be added to or taken from"));
            }
            Edit::Append(_) => check(&format!("{current},{}", without(&given, current)))?,
            _ => without(current, &given),
        };
        settings.insert(name.clone(), value);
    }
    let lag = |name: &str| settings.get(name)?.parse::<i64>().ok();
    if lag("min.compaction.lag.ms").zip(lag("max.compaction.lag.ms")).is_some_and(|(least, greatest)| least > greatest)
    {
        return Err(invalid("min.compaction.lag.ms", "it cannot be above max.compaction.lag.ms"));
    }
    Ok(settings)
}

fn without(list: &str, taken: &str) -> String {
    let taken: BTreeSet<_> = list_items(taken).collect();
    list_items(list).filter(|item| !taken.contains(item)).collect::<Vec<_>>().join(",")
}
