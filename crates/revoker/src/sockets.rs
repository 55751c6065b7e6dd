//! Closes the API server's connections, as `ss --kill` does. Kubernetes authorizes a watch only
//! when the watch opens, and has no call that ends a watch.
//!
//! All connections are closed, because a copy of a certificate can be used from any address, and a
//! load balancer hides client addresses. Legitimate clients reconnect at once. `sock_diag(7)`
//! describes the message layouts.

use std::io::{self, Read};

use nix::libc::{self, ENOENT};
use socket2::{Domain, Socket, Type};

const DUMP: u16 = 20;
const DESTROY: u16 = 21;
const HEADER_BYTES: usize = 16;
/// The size of `inet_diag_sockid`, which starts with the local port and ends with a cookie that the
/// kernel never reuses.
const ID_BYTES: usize = 48;
/// Selects the states ESTABLISHED and CLOSE_WAIT. In CLOSE_WAIT, a client that has shut down its
/// sending side can still read.
const CONNECTED: u32 = 1 << 1 | 1 << 8;
const LISTENING: u32 = 1 << 10;

/// Closes every connection to the local port, and returns how many were closed.
pub fn close_all(port: u16) -> io::Result<usize> {
    let (mut kernel, mut closed) = (open()?, 0);
    for (family, id) in find(&mut kernel, CONNECTED, port)? {
        let destroyed = if_found(send_diag_request(&mut kernel, DESTROY, family, CONNECTED, &id))?;
        closed += usize::from(destroyed.is_some());
    }
    Ok(closed)
}

pub fn is_listened_on(port: u16) -> io::Result<bool> {
    Ok(!find(&mut open()?, LISTENING, port)?.is_empty())
}

/// Fails on a kernel that was built without `CONFIG_INET_DIAG_DESTROY`. It closes nothing.
pub fn check_kernel() -> io::Result<()> {
    if_found(send_diag_request(&mut open()?, DESTROY, libc::AF_INET, CONNECTED, &[0; ID_BYTES]))
        .map(drop)
}

/// Returns the address family and the ID of each socket on the local port.
fn find(kernel: &mut Socket, states: u32, port: u16) -> io::Result<Vec<(i32, Vec<u8>)>> {
    let mut found = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let ids = send_diag_request(kernel, DUMP, family, states, &[0; ID_BYTES]);
        // A host may have no IPv6.
        let ids = if family == libc::AF_INET6 { if_found(ids)?.unwrap_or_default() } else { ids? };
        found.extend(
            ids.into_iter().filter(|id| id.starts_with(&port.to_be_bytes())).map(|id| (family, id)),
        );
    }
    Ok(found)
}

fn open() -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, Some(libc::NETLINK_SOCK_DIAG.into()))
}

fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(ENOENT | libc::ESTALE)) => Ok(None),
        result => result.map(Some),
    }
}

/// Sends one `inet_diag_req_v2`, and returns the IDs in the replies.
fn send_diag_request(
    kernel: &mut Socket,
    kind: u16,
    family: i32,
    states: u32,
    id: &[u8],
) -> io::Result<Vec<Vec<u8>>> {
    let body = [&[family as u8, libc::IPPROTO_TCP as u8, 0, 0], &states.to_ne_bytes(), id].concat();
    let length = (HEADER_BYTES + body.len()) as u32;
    let flags = (libc::NLM_F_REQUEST
        | if kind == DUMP { libc::NLM_F_DUMP } else { libc::NLM_F_ACK }) as u16;
    kernel.send(
        &[&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body]
            .concat(),
    )?;

    let (mut ids, mut buffer) = (Vec::new(), vec![0; 64 * 1024]);
    loop {
        let received = kernel.read(&mut buffer)?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let (length, kind) =
                (u32::from_ne_bytes([a, b, c, d]) as usize, u16::from_ne_bytes([e, f]));
            let body = rest.get(HEADER_BYTES..length).and_then(<[u8]>::split_first_chunk);
            let (first, after) = body.ok_or(io::ErrorKind::InvalidData)?;
            match (i32::from(kind), i32::from_ne_bytes(*first)) {
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, 0) => return Ok(ids),
                (libc::NLMSG_DONE | libc::NLMSG_ERROR, code) => {
                    return Err(io::Error::from_raw_os_error(-code));
                }
                _ => ids.extend(after.get(..ID_BYTES).map(Vec::from)),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
