//! Serves a fake's routes on the hub.

use std::net::{Ipv6Addr, TcpListener};

use axum::Router;
use tokio::sync::oneshot;

pub struct Web {
    /// The server listens on this port at both of the hub's addresses.
    pub port: u16,
    _until_dropped: oneshot::Sender<()>,
}

impl Web {
    pub fn serve(routes: Router) -> Self {
        Self::serve_on(0, routes)
    }

    pub fn serve_on(port: u16, routes: Router) -> Self {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (port, (sender, dropped)) = (listener.local_addr().unwrap().port(), oneshot::channel());
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                tokio::spawn(
                    axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), routes)
                        .into_future(),
                );
                let _ = dropped.await;
            });
        });
        Self { port, _until_dropped: sender }
    }
}
