//! NodeGroup, InventoryMachine and Enforcement objects, as a part of the config.
//!
//! A spec has the same keys as the file, and passes the same checks. It never names a file. Each object
//! is judged by itself: if its spec is invalid, the spec that was last accepted stays in force.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use nodeproof_decision::Unadopted;
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::file::{File, Group, GroupObject, Mode};
use crate::yaml::{Source, Spanned, Texts};

/// The only Enforcement object that counts has this name.
pub const ENFORCEMENT: &str = "cluster";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum Kind {
    Enforcement,
    NodeGroup,
    InventoryMachine,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Resource {
    pub kind: Kind,
    pub name: String,
    uid: Value,
    generation: Value,
    /// Times in RFC 3339 sort as text.
    created_at: String,
    is_deleting: bool,
    spec: Value,
    accepted: Option<Value>,
}

/// Says what became of one version of an object.
#[derive(Debug, Clone, PartialEq)]
pub struct Verdict {
    uid: Value,
    generation: Value,
    /// Says why the object's spec is not in force.
    pub problem: Option<String>,
    pub in_force: Option<Value>,
}

pub type Verdicts = BTreeMap<(Kind, String), Verdict>;

/// The keys of `kubernetes` that an Enforcement object can set. A key in the config file comes first.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct Enforcement {
    mode: Option<Mode>,
    unadopted_nodes: Option<Unadopted>,
    control_plane_nodes: Option<Spanned<Texts>>,
    trusted_users: Option<Spanned<Texts>>,
    require_certificate: Option<bool>,
}

impl Resource {
    /// Returns `None` for an object that is not one of nodeproof's three kinds.
    pub fn of(object: &Value) -> Option<Self> {
        let (metadata, is_ours) = (&object["metadata"], object["apiVersion"] == "nodeproof.io/v1");
        Some(Self {
            kind: Kind::deserialize(&object["kind"]).ok().filter(|_| is_ours)?,
            name: metadata["name"].as_str().unwrap_or_default().into(),
            uid: metadata["uid"].clone(),
            generation: metadata["generation"].clone(),
            created_at: metadata["creationTimestamp"].as_str().unwrap_or_default().into(),
            is_deleting: metadata["deletionTimestamp"].is_string(),
            spec: Some(&object["spec"])
                .filter(|spec| !spec.is_null())
                .cloned()
                .unwrap_or(json!({})),
            accepted: object["status"].get("accepted").cloned(),
        })
    }

    /// Gives `take` the spec and then, if that fails, the spec that was last accepted.
    pub fn judge<T>(
        &self,
        mut take: impl FnMut(&Value) -> Result<T, Error>,
    ) -> (Option<T>, Verdict) {
        let (taken, problem) = match take(&self.spec) {
            Ok(taken) => (Some((taken, &self.spec)), None),
            Err(error) => (
                self.accepted.as_ref().and_then(|spec| Some((take(spec).ok()?, spec))),
                Some(error.to_string()),
            ),
        };
        let (taken, in_force) = taken.unzip();
        (
            taken,
            Verdict {
                uid: self.uid.clone(),
                generation: self.generation.clone(),
                problem,
                in_force: in_force.cloned(),
            },
        )
    }

    /// Of two objects that conflict, the one that sorts first here stays in force. It is one that has not
    /// been edited since it was accepted, or else the older one.
    pub fn seniority(&self) -> impl Ord + '_ {
        (self.accepted.as_ref() != Some(&self.spec), &self.created_at, &self.name)
    }

    /// Returns a spec as text to parse, with the object's name as its `name`.
    pub fn named(&self, spec: &Value) -> Result<Source, Error> {
        let mut spec = spec
            .as_object()
            .cloned()
            .ok_or_else(|| Error::Usage("spec takes keys with their values".into()))?;
        if spec.insert("name".into(), self.name.as_str().into()).is_some() {
            return Err(Error::Usage("the name is metadata.name. Remove spec.name".into()));
        }
        Ok(Source::of_object(self.to_string().as_ref(), &spec.into()))
    }

    fn add_to(&self, file: &mut File, spec: &Value) -> Result<(), Error> {
        match (self.kind, &mut file.kubernetes) {
            (Kind::NodeGroup, _) => {
                if file.groups().iter().any(|group| group.name.value.as_str() == self.name) {
                    return Err(Error::Usage(
                        "the config file has a group of this name. Rename or remove one".into(),
                    ));
                }
                file.groups
                    .get_or_insert(Spanned { value: Vec::new(), line: 1 })
                    .value
                    .push(self.group(spec)?);
            }
            (Kind::Enforcement, _) if self.name != ENFORCEMENT => {
                return Err(Error::Usage(format!(
                    "only the Enforcement named {ENFORCEMENT} counts. Rename this one"
                )));
            }
            (Kind::Enforcement, Some(own)) => {
                let given: Enforcement = Source::of_object("".as_ref(), spec).parse()?;
                own.mode = own.mode.or(given.mode);
                own.unadopted_nodes = own.unadopted_nodes.or(given.unadopted_nodes);
                own.control_plane_nodes =
                    own.control_plane_nodes.take().or(given.control_plane_nodes);
                own.trusted_users = own.trusted_users.take().or(given.trusted_users);
                own.require_certificate = own.require_certificate.or(given.require_certificate);
            }
            (Kind::Enforcement | Kind::InventoryMachine, _) => {}
        }
        Ok(())
    }

    fn group(&self, spec: &Value) -> Result<Group, Error> {
        let mut spec = spec.clone();
        if cut(&mut spec, "", "default").is_some() {
            return Err(Error::Usage(
                "only a group in the config file can be the default. Remove spec.default".into(),
            ));
        }
        let priority = cut(&mut spec, "", "priority").map_or(Ok(0), i32::deserialize);
        let object = GroupObject {
            priority: priority.map_err(|_| Error::Usage("priority takes a whole number".into()))?,
            is_deleting: self.is_deleting,
            policy: inline(&mut spec, "boot", "policy")?,
            trial_policy: inline(&mut spec, "boot", "trial_policy")?,
            ima_policy: inline(&mut spec, "ima", "policy")?,
            ima_trial_policy: inline(&mut spec, "ima", "trial_policy")?,
        };
        Ok(Group { object: Some(object), ..self.named(&spec)?.parse()? })
    }
}

fn cut(spec: &mut Value, section: &str, key: &str) -> Option<Value> {
    spec.pointer_mut(section)?.as_object_mut()?.remove(key)
}

/// Takes a policy out of a spec, which has it in the place of a file's name.
fn inline<T: DeserializeOwned>(
    spec: &mut Value,
    section: &str,
    key: &str,
) -> Result<Option<T>, Error> {
    let parsed = cut(spec, &format!("/{section}"), key).map(|rules| match rules.is_object() {
        true => T::deserialize(rules).map_err(|cause| printable(&cause.to_string())),
        false => Err("it takes the policy itself, as `learn` prints it".into()),
    });
    parsed.transpose().map_err(|problem| Error::Usage(format!("{section}.{key}: {problem}")))
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.kind, printable(&self.name))
    }
}

impl Verdict {
    /// Returns whether the verdict is about this very version of the object.
    pub fn is_on(&self, object: &Value) -> bool {
        (&object["metadata"]["uid"], &object["metadata"]["generation"])
            == (&self.uid, &self.generation)
    }
}

/// Says which of an Enforcement's keys the config file gives another value.
fn overridden(file: &File, spec: &Value) -> Option<String> {
    fn differs<T: PartialEq>(own: Option<T>, given: Option<T>) -> bool {
        own.zip(given).is_some_and(|(own, given)| own != given)
    }
    let (own, given) = (
        file.kubernetes.as_ref()?,
        Source::of_object("".as_ref(), spec).parse::<Enforcement>().ok()?,
    );
    let keys = [
        ("mode", differs(own.mode, given.mode)),
        ("unadopted_nodes", differs(own.unadopted_nodes, given.unadopted_nodes)),
    ];
    let (key, _) = keys.into_iter().find(|(_, differs)| *differs)?;
    Some(format!("the config file sets kubernetes.{key}, which comes first. Remove it there"))
}

/// Returns the file with the groups and the settings of the objects. `check` is given the file with one
/// object at a time, so that any error is that object's.
pub(super) fn merged(
    source: &Source,
    objects: &[Arc<Resource>],
    check: impl Fn(&Source, File) -> Result<(), Error>,
) -> Result<(File, Verdicts), Error> {
    let (mut file, mut verdicts) = (source.parse::<File>()?, Verdicts::new());
    let (in_file, no_place) = (file.groups().len(), Source::of_object(&source.path, &Value::Null));
    for object in objects.iter().filter(|object| object.kind != Kind::InventoryMachine) {
        let (spec, mut verdict) = object.judge(|spec| {
            let mut alone = source.parse()?;
            object.add_to(&mut alone, spec)?;
            check(&no_place, alone).map(|()| spec.clone())
        });
        if let Some(spec) = spec {
            verdict.problem = verdict
                .problem
                .or_else(|| overridden(&file, &spec).filter(|_| object.kind == Kind::Enforcement));
            object.add_to(&mut file, &spec)?;
        }
        verdicts.insert((object.kind, object.name.clone()), verdict);
    }
    // The same objects give the same policy, in whatever order they were listed.
    if let Some(groups) = &mut file.groups {
        let rank = |group: &Group| {
            (Reverse(group.object.as_ref().map(|own| own.priority)), group.name.value.clone())
        };
        groups.value[in_file..].sort_by_cached_key(rank);
    }
    Ok((file, verdicts))
}
