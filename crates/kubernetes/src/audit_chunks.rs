//! Stores pieces of the audit log's files as `AuditChunk` objects.
//!
//! Chunk `N` of a file holds its bytes from `N * CHUNK_BYTES`, compressed with zlib. Only a file's last
//! chunk is ever rewritten. Sizes are annotations, so that a list needs only the objects' metadata.

use jiff::Timestamp;
use kube::Api;
use kube::api::{ListParams, PartialObjectMeta};
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
use nodeproof_audit::SegmentName;
use nodeproof_protocol::Bytes;
use serde_json::{Value, json};

use crate::cluster::{call, list};
use crate::crds::AuditChunk;
use crate::names::API_VERSION;
use crate::objects::reference;
use crate::{Cluster, Error};

/// A chunk of this size compresses to well under the 1.5 MiB that etcd allows one object.
pub const CHUNK_BYTES: u64 = 256 * 1024;
const FORMAT_VERSION: u32 = 1;
const BYTES: &str = "nodeproof.io/bytes";
const STORED_BYTES: &str = "nodeproof.io/stored-bytes";

#[derive(Debug, Clone, PartialEq)]
pub struct Chunk {
    pub file: SegmentName,
    pub index: u64,
    pub bytes: u64,
    /// The chunk takes about this much space in etcd.
    pub stored_bytes: u64,
    pub created_at: Timestamp,
}

#[derive(Clone, Copy)]
pub enum Consistency {
    /// The API server may have to read every chunk's data from etcd, although it returns none of it.
    Latest,
    /// The API server answers from its cache, which may lag.
    Cached,
}

impl Cluster {
    /// Returns the chunks in the order of their files and indexes.
    pub async fn audit_chunks(&self, consistency: Consistency) -> Result<Vec<Chunk>, Error> {
        let read = |PartialObjectMeta::<AuditChunk> { metadata, .. }| {
            let (file, index) = metadata.name.as_ref()?.rsplit_once('.')?;
            let number =
                |key| metadata.annotations.as_ref()?.get(key)?.parse::<u32>().ok().map(u64::from);
            Some(Chunk {
                file: SegmentName::parse(file)?,
                index: index.parse().ok()?,
                bytes: number(BYTES)?.min(CHUNK_BYTES),
                stored_bytes: number(STORED_BYTES)?,
                created_at: metadata.creation_timestamp.as_ref()?.0,
            })
        };
        let api = Api::all(self.client.clone());
        let listed = match consistency {
            Consistency::Latest => list(&api, ListParams::default()).await?,
            Consistency::Cached => call(api.list(&ListParams::default().match_any())).await?.items,
        };
        let mut all = Vec::from_iter(listed.into_iter().filter_map(read));
        all.sort_by(|a, b| (&a.file, a.index).cmp(&(&b.file, b.index)));
        Ok(all)
    }

    pub async fn read_audit_chunk(&self, file: &SegmentName, index: u64) -> Result<Vec<u8>, Error> {
        let failed = |problem| Error::Failed(format!("the AuditChunk {file}.{index} {problem}"));
        let mut object = self.get(&chunk(file, index)).await?.ok_or_else(|| failed("is gone"))?;
        let is_known = object["spec"]["formatVersion"] == FORMAT_VERSION;
        let data = serde_json::from_value(object["spec"]["data"].take()).ok().filter(|_| is_known);
        let bytes = data.and_then(|Bytes(data)| {
            decompress_to_vec_zlib_with_limit(&data, CHUNK_BYTES as usize).ok()
        });
        bytes.ok_or_else(|| failed("is damaged, or from a later release"))
    }

    pub async fn write_audit_chunk(
        &self,
        file: &SegmentName,
        index: u64,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let (mut object, data) =
            (chunk(file, index), String::from(Bytes(compress_to_vec_zlib(bytes, 4))));
        object["metadata"]["annotations"] =
            json!({ BYTES: bytes.len().to_string(), STORED_BYTES: data.len().to_string() });
        object["spec"] = json!({ "formatVersion": FORMAT_VERSION, "data": data });
        match self.merge(&object).await {
            Err(Error::Conflict) => self.create(&object).await,
            merged => merged,
        }
    }

    pub async fn delete_audit_chunk(&self, Chunk { file, index, .. }: &Chunk) -> Result<(), Error> {
        self.delete(&chunk(file, *index)).await.map(drop)
    }
}

fn chunk(file: &SegmentName, index: u64) -> Value {
    reference(API_VERSION, "AuditChunk", None, &format!("{file}.{index}"))
}
