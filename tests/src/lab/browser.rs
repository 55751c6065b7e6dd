//! Drives headless Chromium through WebDriver. Start it in a `Lab`, where it has no network.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Daemon, Run, wait_until};

const DRIVER: &str = "127.0.0.1:9515";

pub struct Browser {
    session: String,
    _driver: Daemon,
    _home: TempDir,
}

impl Browser {
    pub const TAB: char = '\u{e004}';
    pub const ENTER: char = '\u{e007}';
    pub const BACKSPACE: char = '\u{e003}';
    pub const DOWN: char = '\u{e015}';

    pub fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let _driver =
            Command::new("chromedriver").env("HOME", home.path()).arg("--port=9515").start();
        wait_until("chromedriver listens", || TcpStream::connect(DRIVER).is_ok());
        // The lab runs as root, and Chromium starts as root only without its sandbox.
        let flags = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --disable-quic --no-first-run \
                     --disable-background-networking --disable-component-update --disable-sync --window-size=1400,1000";
        let options = json!({
            "goog:chromeOptions": { "args": flags.split(' ').collect::<Vec<_>>() },
            "goog:loggingPrefs": { "browser": "ALL" },
        });
        let made = request("POST /session", &json!({ "capabilities": { "alwaysMatch": options } }));
        Self { session: made["sessionId"].as_str().unwrap().into(), _driver, _home: home }
    }

    pub fn open(&self, file: &Path) {
        self.call("url", json!({ "url": format!("file://{}", file.display()) }));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Returns the text of each element that matches `selector`.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        serde_json::from_value(self.evaluate(&format!(
            "[...document.querySelectorAll({selector:?})].map(e => e.textContent)"
        )))
        .unwrap()
    }

    pub fn press(&self, keys: impl IntoIterator<Item = char>) {
        let strokes: Vec<_> = keys
            .into_iter()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })))
            .collect();
        self.call(
            "actions",
            json!({ "actions": [{ "type": "key", "id": "keys", "actions": strokes }] }),
        );
    }

    /// Emulates the system's color scheme, which is `dark` or `light`.
    pub fn prefer(&self, scheme: &str) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.call(
            "goog/cdp/execute",
            json!({ "cmd": "Emulation.setEmulatedMedia", "params": features }),
        );
    }

    /// Returns script errors and violations of the page's content security policy.
    pub fn complaints(&self) -> Value {
        self.call("se/log", json!({ "type": "browser" }))
    }

    fn call(&self, command: &str, body: Value) -> Value {
        request(&format!("POST /session/{}/{command}", self.session), &body)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = send(&format!("DELETE /session/{}", self.session), &json!({}));
    }
}

fn request(line: &str, body: &Value) -> Value {
    let mut reply: Value = serde_json::from_slice(&send(line, body).unwrap()).unwrap();
    assert!(reply["value"].get("error").is_none(), "{line}: {}", reply["value"]["message"]);
    reply["value"].take()
}

fn send(line: &str, body: &Value) -> std::io::Result<Vec<u8>> {
    let (mut stream, body) = (BufReader::new(TcpStream::connect(DRIVER)?), body.to_string());
    let request = format!(
        "{line} HTTP/1.1\r\nhost: {DRIVER}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.get_mut().write_all(request.as_bytes())?;
    let head = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = head
        .filter_map(|line| line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok())
        .max();
    let mut reply = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut reply).map(|()| reply)
}
