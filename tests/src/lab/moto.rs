//! moto provides EC2, IAM, STS and KMS. It checks signatures and permissions, except during setup.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use super::{ACCOUNT, Credentials, HUB, Imds, REGION};
use crate::{Daemon, Host, Run, Site, wait_until};

const PORT: u16 = 5000;

pub struct Moto {
    _server: Daemon,
    pub vpc: String,
    subnet: String,
    checks_callers: bool,
}

impl Moto {
    pub const IMAGE: &str = "ami-0123456789abcdef0";

    /// Starts moto with a VPC that covers the lab's network, and a role `worker` in a profile
    /// `nodes`.
    pub fn start() -> Self {
        let mut command = Command::new("moto_server");
        command.env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false").env("AWS_EC2_METADATA_DISABLED", "true");
        let server = command.words(&format!("-H {HUB} -p {PORT}")).start();
        wait_until("moto listens", || TcpStream::connect((HUB, PORT)).is_ok());

        let mut moto = Self {
            _server: server,
            vpc: String::new(),
            subnet: String::new(),
            checks_callers: true,
        };
        moto.new_network();
        let verifier = json!({ "AWS": format!("arn:aws:iam::{ACCOUNT}:user/verifier") });
        let statement =
            json!({ "Effect": "Allow", "Action": "sts:AssumeRole", "Principal": verifier });
        let trust = json!({ "Version": "2012-10-17", "Statement": [statement] });
        // moto has no instance identity role, and requires a role for every session.
        for role in ["aws:ec2-instance", "worker&Path=/platform/nodes/", "other"] {
            moto.iam(&format!("CreateRole&RoleName={role}&AssumeRolePolicyDocument={trust}"));
        }
        moto.iam("CreateInstanceProfile&InstanceProfileName=nodes");
        moto.iam("AddRoleToInstanceProfile&InstanceProfileName=nodes&RoleName=worker");
        moto
    }

    /// Creates a new VPC with the same address range, in which later instances are launched.
    pub fn new_network(&mut self) {
        self.vpc = text_of("vpcId", &self.ec2("CreateVpc&CidrBlock=198.18.0.0/16"));
        let subnet = format!("CreateSubnet&VpcId={}&CidrBlock=198.18.0.0/16", self.vpc);
        self.subnet = text_of("subnetId", &self.ec2(&subnet));
    }

    /// Replaces the permissions of a `User` or a `Role`.
    pub fn allow(&self, kind: &str, name: &str, permissions: &[&str]) {
        let statement = json!({ "Effect": "Allow", "Action": permissions, "Resource": "*" });
        let policy = json!({ "Version": "2012-10-17", "Statement": [statement] });
        self.iam(&format!(
            "Put{kind}Policy&{kind}Name={name}&PolicyName=p&PolicyDocument={policy}"
        ));
    }

    /// Gives the verifier a user with only these permissions, and a group with these conditions.
    pub fn serve_site(&self, site: &mut Site, permissions: &[&str], conditions: &str) {
        self.iam("CreateUser&UserName=verifier");
        self.allow("User", "verifier", permissions);
        let key = self.iam("CreateAccessKey&UserName=verifier");
        let key = (text_of("AccessKeyId", &key), text_of("SecretAccessKey", &key));
        site.use_aws(&Self::url(), key, &format!("vpc: {}, {conditions}", self.vpc));
    }

    /// Launches an instance. `more` holds further parameters of RunInstances.
    pub fn launch(&self, host: &Host, more: &str) -> Imds {
        let (image, subnet, address) = (Self::IMAGE, &self.subnet, host.address);
        let id = text_of("instanceId", &self.ec2(&format!(
            "RunInstances&MinCount=1&MaxCount=1&ImageId={image}&SubnetId={subnet}&PrivateIpAddress={address}&{more}"
        )));
        Imds::start(&id, &self.assume("aws:ec2-instance", &id))
    }

    pub fn assume(&self, role: &str, session: &str) -> Credentials {
        let action = format!(
            "AssumeRole&RoleArn=arn:aws:iam::{ACCOUNT}:role/{role}&RoleSessionName={session}"
        );
        let reply = self.call("sts", "2011-06-15", &action);
        Credentials {
            access_key_id: text_of("AccessKeyId", &reply),
            secret: text_of("SecretAccessKey", &reply),
            token: text_of("SessionToken", &reply),
        }
    }

    pub fn ec2(&self, action: &str) -> String {
        self.call("ec2", "2016-11-15", action)
    }

    pub fn iam(&self, action: &str) -> String {
        self.call("iam", "2010-05-08", action)
    }

    /// Returns the text of the first element called `element` in the instance's description.
    pub fn describe(&self, instance: &Imds, element: &str) -> String {
        text_of(
            element,
            &self.ec2(&format!("DescribeInstances&InstanceId.1={}", instance.instance_id)),
        )
    }

    pub fn kms(&self, action: &str, request: &Value) -> Value {
        let headers = format!(
            "content-type: application/x-amz-json-1.1\r\nx-amz-target: TrentService.{action}"
        );
        let reply = self.send("POST /", "kms", &headers, &request.to_string());
        serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap_or_default()
    }

    /// Makes a bucket, or an object in one.
    pub fn put(&self, path: &str, content: &str) {
        self.send(&format!("PUT /{path}"), "s3", "content-type: text/plain", content);
    }

    /// Sends an S3 request. `line` is a method and a path. Returns the reply, including its
    /// headers.
    pub fn s3(&self, line: &str, header: &str, body: &str) -> String {
        self.send(line, "s3", &format!("content-type: text/plain\r\n{header}"), body)
    }

    /// Turns moto's signature and permission checks on or off. moto miscomputes the signature of a
    /// query that contains a slash, as every directory listing does.
    pub fn check_callers(&mut self, checks: bool) {
        self.checks_callers = checks;
        set_checks(checks);
    }

    pub fn url() -> String {
        format!("http://{HUB}:{PORT}")
    }

    fn call(&self, service: &str, version: &str, action: &str) -> String {
        self.send(
            "POST /",
            service,
            "content-type: application/x-www-form-urlencoded",
            &format!("Version={version}&Action={action}"),
        )
    }

    fn send(&self, line: &str, service: &str, headers: &str, body: &str) -> String {
        let headers = format!(
            "{headers}\r\nauthorization: AWS4-HMAC-SHA256 \
             Credential=setup/20260101/{REGION}/{service}/aws4_request, SignedHeaders=host, Signature=0"
        );
        set_checks(false);
        let reply = request(line, &headers, body);
        set_checks(self.checks_callers);
        reply
    }
}

impl Site {
    /// Adds a group `ec2` whose `aws` section has `keys`. The config then ends with the `aws`
    /// entry.
    pub(super) fn use_aws(&mut self, url: &str, (id, secret): (String, String), keys: &str) {
        self.environment = vec![("AWS_ACCESS_KEY_ID", id), ("AWS_SECRET_ACCESS_KEY", secret)];
        self.configure(&format!(
            "  - name: ec2
    aws: {{account: '{ACCOUNT}', region: {REGION}, {keys}}}
aws:
  - account: '{ACCOUNT}'
    region: {REGION}
    insecure_http: true
    ec2_calls_per_second: 50
    sts_endpoint: {url}
    ec2_endpoint: {url}
    iam_endpoint: {url}
"
        ));
    }

    /// Adds a key to the group `ec2`, beside its `aws` section.
    pub fn configure_ec2_group(&self, line: &str) {
        self.edit("nodeproof.yaml", "\n  - name: ec2\n", &format!("\n  - name: ec2\n    {line}\n"));
    }
}

fn set_checks(are_on: bool) {
    let unchecked_calls = if are_on { "0" } else { "inf" };
    request("POST /moto-api/reset-auth", "content-type: text/plain", unchecked_calls);
}

#[track_caller]
fn request(line: &str, headers: &str, body: &str) -> String {
    let (mut stream, length) = (TcpStream::connect((HUB, PORT)).unwrap(), body.len());
    let request = format!(
        "{line} HTTP/1.0\r\nhost: {HUB}:{PORT}\r\ncontent-length: {length}\r\n{headers}\r\n\r\n{body}"
    );
    stream.write_all(request.as_bytes()).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert!(matches!(reply.split(' ').nth(1), Some("200" | "204")), "{body}: {reply}");
    reply
}

/// Returns the text of the first element called `element`.
#[track_caller]
pub fn text_of(element: &str, xml: &str) -> String {
    let (_, rest) =
        xml.split_once(&format!("<{element}>")).unwrap_or_else(|| panic!("no {element}: {xml}"));
    rest.split('<').next().unwrap().to_owned()
}
