//! Sends and receives JSON messages, each after its length.

use std::io::{Error, Result};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> Result<()> {
    // One write makes one TLS record.
    let mut frame = Vec::with_capacity(512);
    frame.extend([0; 4]);
    serde_json::to_writer(&mut frame, message)?;
    let length = u32::try_from(frame.len() - 4).map_err(Error::other)?;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    stream.write_all(&frame).await?;
    stream.flush().await
}

pub async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> Result<T> {
    let length = read_length(stream, limit).await?;
    read_body(stream, length).await
}

pub async fn read_length(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> Result<usize> {
    let length = stream.read_u32().await? as usize;
    if length > limit {
        Err(Error::other(format!("a message is over {limit} bytes")))
    } else {
        Ok(length)
    }
}

pub async fn read_body<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    length: usize,
) -> Result<T> {
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    Ok(serde_json::from_slice(&body)?)
}
