//! Stores the ledger as custom resources: a `NodeIdentity` for each instance, a `NodeName` for each
//! node name, an `EndorsementKey` for each TPM, an `AuditHead` for each audit chain, and one
//! `NodeLedger`. Each write is a compare-and-swap on one resourceVersion.
//!
//! Records are keyed by instance and not by node name, because a revocation must outlive the name
//! and can happen before the instance has a name.

use std::marker::PhantomData;
use std::sync::Arc;

use jiff::Timestamp;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, PostParams, Preconditions};
use kube::{Api, Resource};
use nodeproof_audit::Checkpoint;
use nodeproof_decision::{Owner, Record};
use nodeproof_protocol::{AuditId, Claim, ClusterName, Fingerprint, NodeName};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::cluster::{call, find, list_with};
use crate::crds::{self, Header};
use crate::{Cache, Cluster, Error};

pub(crate) const GROUP: &str = "nodeproof.io";
const FORMAT_VERSION: i64 = 1;

/// Converts a ledger value to and from the spec of one kind of object.
pub trait Entry: Clone + PartialEq + Send + Sync + 'static {
    type Object: Resource<DynamicType = ()>;
    type Spec: Serialize + DeserializeOwned;

    fn to_spec(&self, header: Header) -> Self::Spec;
    fn from_spec(spec: Self::Spec) -> Option<Self>;
}

/// A `NodeName` object records the instance that owns a node name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NameLock {
    pub instance: Claim,
    /// This is true if the name was not managed when the instance took it.
    pub is_first: bool,
}

/// An `EndorsementKey` object is named after the key's hash, and records the instance that owns the
/// TPM.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TpmLock(pub Claim);

/// The `NodeLedger` object records the cluster that the ledger was created for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LedgerMarker(pub ClusterName);

/// Objects are fetched untyped and parsed one by one, so that one damaged object fails no list.
pub struct Objects<E> {
    api: Api<DynamicObject>,
    entry: PhantomData<E>,
}

pub type Cached<E> = Read<Arc<E>>;

/// Describes an object that cannot be parsed. Such an object causes errors only for its own node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unreadable {
    /// Gives the object's kind and name.
    pub object: String,
    /// The instance that the object names, if that much can be read.
    pub instance: Option<Box<Claim>>,
    pub version: String,
    /// This is true if a later release wrote the object, which is then not damaged.
    pub is_newer: bool,
}

/// A successful read gives an entry and its resourceVersion.
pub type Read<E> = Result<(E, String), Unreadable>;

impl<E: Entry> Objects<E> {
    pub fn new(cluster: &Cluster) -> Self {
        Self { api: Api::all_with(cluster.client.clone(), &resource::<E>()), entry: PhantomData }
    }

    pub async fn get(&self, name: &str) -> Result<Option<Read<E>>, Error> {
        Ok(find(self.api.get(name)).await?.map(read))
    }

    pub async fn created_at(&self, name: &str) -> Result<Option<Timestamp>, Error> {
        let object = find(self.api.get(name)).await?;
        Ok(object.and_then(|object| object.metadata.creation_timestamp).map(|time| time.0))
    }

    /// Returns each object under its name.
    pub async fn list(&self) -> Result<Vec<(String, Read<E>)>, Error> {
        let named = |object: DynamicObject| {
            Some((object.metadata.name.clone().unwrap_or_default(), read(object)))
        };
        list_with(&self.api, ListParams::default(), named).await
    }

    /// Writes the object if its resourceVersion is still `from`. If `from` is `None`, the object
    /// must not exist yet. If `to` is `None`, the object is deleted.
    pub async fn swap(&self, name: &str, from: Option<&str>, to: Option<&E>) -> Result<(), Error> {
        let resource_version = from.map(String::from);
        let Some(to) = to else {
            if resource_version.is_none() {
                return self.get(name).await?.map_or(Ok(()), |_| Err(Error::Conflict));
            }
            let only = DeleteParams::default()
                .preconditions(Preconditions { resource_version, uid: None });
            return call(self.api.delete(name, &only)).await.map(drop);
        };
        // A write that changes nothing keeps the resourceVersion, so a concurrent writer would see
        // no conflict. A fresh ID makes every write a change.
        let write = AuditId::fresh().to_string();
        let spec = to.to_spec(Header { format_version: FORMAT_VERSION, write });
        let mut object = DynamicObject::new(name, &resource::<E>()).data(json!({ "spec": spec }));
        object.metadata.resource_version = resource_version;
        match from {
            None => call(self.api.create(&PostParams::default(), &object)).await.map(drop),
            Some(_) => {
                call(self.api.replace(name, &PostParams::default(), &object)).await.map(drop)
            }
        }
    }

    pub fn watch(&self, changed: impl Fn() + Send + Sync + 'static) -> Cache<Cached<E>> {
        let project =
            |object| Some(read(object).map(|(entry, version)| (Arc::new(entry), version)));
        Cache::watch(&E::Object::plural(&()), self.api.clone(), project, move |_| changed())
    }
}

/// Returns the instance's object name, such as `ID.REGION.ACCOUNT.PROVIDER`. The provider comes
/// last and determines the number of parts before it, so no two instances share a name.
pub fn identity_name(instance: &Claim) -> String {
    let name = instance.to_string().rsplit('/').collect::<Vec<_>>().join(".");
    // If the parts themselves contain dots, two instances could get the same name, so a hash is
    // used instead.
    let is_plain =
        !matches!(instance, Claim::Cloud { instance } if instance.as_str().contains('.'));
    match name.parse::<NodeName>() {
        Ok(valid) if valid.as_str() == name && is_plain => name,
        _ => format!("{}.sha256", Fingerprint::of(instance.to_string().as_bytes()).hex()),
    }
}

fn resource<E: Entry>() -> ApiResource {
    ApiResource::erase::<E::Object>(&())
}

fn read<E: Entry>(DynamicObject { metadata, mut data, .. }: DynamicObject) -> Read<E> {
    let (spec, version) = (data["spec"].take(), metadata.resource_version.unwrap_or_default());
    let format = spec["formatVersion"].as_i64();
    let instance = spec["instance"].as_str().and_then(|text| text.parse().ok()).map(Box::new);
    match serde_json::from_value(spec)
        .ok()
        .and_then(E::from_spec)
        .filter(|_| format == Some(FORMAT_VERSION))
    {
        Some(entry) => Ok((entry, version)),
        None => Err(Unreadable {
            object: format!("{} {}", E::Object::kind(&()), metadata.name.unwrap_or_default()),
            instance,
            version,
            is_newer: format > Some(FORMAT_VERSION),
        }),
    }
}

impl Entry for Owner {
    type Object = crds::NodeIdentity;
    type Spec = crds::NodeIdentitySpec;

    fn to_spec(&self, header: Header) -> Self::Spec {
        let Self { instance, record } = self;
        let state = match record {
            Record { revocation: Some(_), .. } => "revoked",
            Record { removal: Some(_), .. } => "removed",
            Record { missing_since: Some(_), .. } => "missing",
            Record { registration: Some(_), .. } => "joined",
            Record { enrolled_at: Some(_), .. } => "enrolled",
            Record { .. } => "not_joined",
        };
        let node = record.name().map(ToString::to_string).unwrap_or_default();
        Self::Spec {
            header,
            instance: instance.to_string(),
            node,
            state: state.into(),
            record: json!(record),
        }
    }

    fn from_spec(spec: Self::Spec) -> Option<Self> {
        Some(Self {
            instance: spec.instance.parse().ok()?,
            record: serde_json::from_value(spec.record).ok()?,
        })
    }
}

impl Entry for NameLock {
    type Object = crds::NodeName;
    type Spec = crds::NodeNameSpec;

    fn to_spec(&self, header: Header) -> Self::Spec {
        Self::Spec { header, instance: self.instance.to_string(), first: self.is_first }
    }

    fn from_spec(spec: Self::Spec) -> Option<Self> {
        Some(Self { instance: spec.instance.parse().ok()?, is_first: spec.first })
    }
}

impl Entry for TpmLock {
    type Object = crds::EndorsementKey;
    type Spec = crds::EndorsementKeySpec;

    fn to_spec(&self, header: Header) -> Self::Spec {
        Self::Spec { header, instance: self.0.to_string() }
    }

    fn from_spec(spec: Self::Spec) -> Option<Self> {
        spec.instance.parse().ok().map(Self)
    }
}

impl Entry for Checkpoint {
    type Object = crds::AuditHead;
    type Spec = crds::AuditHeadSpec;

    fn to_spec(&self, header: Header) -> Self::Spec {
        Self::Spec { header, checkpoint: json!(self) }
    }

    fn from_spec(spec: Self::Spec) -> Option<Self> {
        serde_json::from_value(spec.checkpoint).ok()
    }
}

impl LedgerMarker {
    pub const NAME: &str = "ledger";
}

impl Entry for LedgerMarker {
    type Object = crds::NodeLedger;
    type Spec = crds::NodeLedgerSpec;

    fn to_spec(&self, header: Header) -> Self::Spec {
        Self::Spec { header, cluster: self.0.to_string() }
    }

    fn from_spec(spec: Self::Spec) -> Option<Self> {
        spec.cluster.parse().ok().map(Self)
    }
}
