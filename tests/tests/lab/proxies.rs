//! A proxy in the environment gets the calls to a cloud's API, and nothing else.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use nodeproof_tests::Run;
use nodeproof_tests::lab::{Enforced, FakeAws, FakeInstance, HUB};

type Environment = Vec<(&'static str, String)>;

/// Forwards plain HTTP to the hub. Returns the proxy's environment variables, and the first line of
/// each connection.
pub fn proxy() -> (Environment, Arc<Mutex<Vec<String>>>) {
    let (listener, seen) = (TcpListener::bind((HUB, 0)).unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (url, lines) = (format!("http://{}", listener.local_addr().unwrap()), seen.clone());
    let pass_on = move |mut client: TcpStream| {
        let (mut request, mut line) = (BufReader::new(client.try_clone().ok()?), String::new());
        request.read_line(&mut line).ok()?;
        lines.lock().unwrap().push(line.clone());
        let port = url::Url::parse(line.split(' ').nth(1)?).ok()?.port()?;
        let mut server = TcpStream::connect((HUB, port)).ok()?;
        server.write_all(line.as_bytes()).ok()?;
        let mut reply = server.try_clone().ok()?;
        std::thread::spawn(move || std::io::copy(&mut request, &mut server));
        Some(std::thread::spawn(move || std::io::copy(&mut reply, &mut client)))
    };
    std::thread::spawn(move || listener.incoming().take(100).flatten().filter_map(pass_on).count());
    (["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, url.clone())).into(), seen)
}

#[test]
fn sts_and_ec2_go_through_it_and_metadata_callbacks_and_the_api_server_do_not() {
    let (mut world, aws) = (Enforced::new("ledger: cluster,"), FakeAws::start());
    aws.serve_site(&mut world.site, "");
    world.install();
    let (own, host) = (aws.launch(9, FakeInstance::at("198.18.0.5")), world.host(11));
    own.set_role("verifier", &FakeAws::identity(9).1);
    let (variables, seen) = proxy();
    world.site.environment = variables.clone();
    world.site.environment.extend([
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("http://{}", own.endpoint(&host))),
        ("AWS_EC2_METADATA_DISABLED", "false".into()),
    ]);
    let (instance, _verifier) = (aws.launch(1, FakeInstance::at(host.address)), world.serve());
    let node = instance.machine(&world.site, &host);
    node.agent(&format!("join {} --timeout 0", node.join_flags()))
        .envs(variables)
        .run()
        .assert_success();
    let to_aws = format!("POST http://{HUB}:{}/ HTTP/1.1\r\n", aws.port());
    assert_eq!(*seen.lock().unwrap(), [to_aws.clone(), to_aws]);
}
