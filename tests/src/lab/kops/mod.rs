//! This module provides kops-controller's files, and a client that behaves like nodeup.

mod callback;
mod nodeup;
pub mod sigv4;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

pub use self::callback::{Challenge, Heard};
pub use self::nodeup::{Boot, Key, Nodeup};
use super::{ACCOUNT, Enforced, FakeAws, HUB, Kubernetes, Lab, Openssl, fake_aws};
use crate::{CLUSTER, Finished, Host, Site, wait_until};

pub const PORT: u16 = 3979;
pub const KINDS: [&str; 5] =
    ["kubelet", "kubelet-server", "kube-proxy", "kube-router", "etcd-client-cilium"];
/// This config has characters that re-encoding as YAML or JSON could alter.
pub const NODE_CONFIG: &str = "ClusterName: lab\r\nNote: \"caf\u{e9} <&>\"  \n\n";

/// This holds the controller's PKI directory and, next to it, a state store.
pub struct Controller(pub Openssl);

impl Controller {
    pub fn new(cluster: &Kubernetes) -> Self {
        let files = Openssl::default();
        files.write("kubernetes-ca.crt", &cluster.read("ca.crt"));
        files.write("kubernetes-ca.key", &cluster.read("ca.key"));
        files.write(
            "keypair-ids.yaml",
            "etcd-clients-ca-cilium: \"7002\"\nkubernetes-ca: \"7001\"\n",
        );
        let make = |name: &str, more: &str| {
            files.rsa_key(&format!("{name}.key"));
            files.run(&format!(
                "req -x509 -days 3650 -subj /CN={name} -key {name}.key -out {name}.crt {more}"
            ))
        };
        make("etcd-clients-ca-cilium", "");
        make(
            "kops-controller",
            &format!(
                "-CA kubernetes-ca.crt -CAkey kubernetes-ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:kops-controller.internal.{CLUSTER}"
            ),
        );
        for (file, text) in [
            ("igconfig/node/nodes/nodeupconfig.yaml", NODE_CONFIG),
            ("secrets/dockerconfig", r#"{"Data":"eyJhdXRocyI6e319"}"#),
        ] {
            std::fs::create_dir_all(files.path(file).rsplit_once('/').unwrap().0).unwrap();
            files.write(file, text);
        }
        Self(files)
    }

    /// Returns the controller's config as its ConfigMap holds it.
    pub fn config(&self, cloud: &str, provider: Value) -> Value {
        let directory = self.0.path("");
        let server = json!({ "Listen": ":3988", "caBasePath": format!("{directory}pki"), "certNames": KINDS, "signingCAs": ["kubernetes-ca"], "provider": provider });
        json!({ "clusterName": CLUSTER, "cloud": cloud, "configBase": format!("file://{directory}"), "secretStore": format!("file://{directory}secrets"), "server": server, "cacheNodeidentityInfo": true })
    }

    /// Returns the `kops` section, for a config that `init` did not generate from this controller.
    pub fn section(&self, keys: &str) -> String {
        format!("kops: {{pki: '{}', certificates: {}, {keys}}}", self.0.path(""), json!(KINDS))
    }

    pub fn tls(&self) -> Arc<ServerConfig> {
        let (chain, key) = (
            CertificateDer::from_pem_file(self.0.path("kops-controller.crt")),
            PrivateKeyDer::from_pem_file(self.0.path("kops-controller.key")),
        );
        let config =
            ServerConfig::builder_with_provider(nodeproof_system::tls::crypto_provider().into())
                .with_safe_default_protocol_versions();
        config
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![chain.unwrap()], key.unwrap())
            .unwrap()
            .into()
    }

    /// Returns a nodeup client that dials the verifier on this thread's loopback interface.
    pub fn nodeup(&self, token: impl Fn(&[u8]) -> String + Send + Sync + 'static) -> Nodeup {
        Nodeup::new(
            SocketAddr::new(Ipv4Addr::LOCALHOST.into(), PORT),
            &self.0.read("kubernetes-ca.crt"),
            token,
        )
    }
}

/// This control plane has a verifier that is set up as `docs/kops.md` describes.
pub struct KopsCluster {
    pub enforced: Enforced,
    pub controller: Controller,
}

impl KopsCluster {
    #[expect(clippy::new_without_default, reason = "it moves the thread, which a default must not")]
    pub fn new() -> Self {
        let lab = Lab::new();
        let control = lab.host("198.18.0.5");
        let cluster = Kubernetes::start(&control, "");
        cluster.write("verifier.conf", &cluster.kubeconfig("nodeproof", "nodeproof:verifiers"));
        cluster.kubectl("create namespace kops-system").assert_success();
        Self {
            controller: Controller::new(&cluster),
            enforced: Enforced { site: Site::empty(&control, 3978), cluster, lab },
        }
    }

    pub fn control(&self) -> &Host {
        &self.enforced.site.host
    }

    pub fn try_init(&self, config: &Value, flags: &str) -> Finished {
        let site = &self.enforced.site;
        site.write("controller.json", &config.to_string());
        site.offline(&format!(
            "init --from-kops {} --dir {} --allow-loopback {flags}",
            site.path("controller.json").display(),
            site.path("").display()
        ))
    }

    /// `keys` go into the `kops` section, each followed by a comma.
    #[track_caller]
    pub fn init(&mut self, config: &Value, flags: &str, keys: &str) {
        self.try_init(config, flags).assert_success();
        let Enforced { site, cluster, .. } = &mut self.enforced;
        let ca = CertificateDer::from_pem_file(site.path("join-ca.crt")).unwrap();
        site.pin = nodeproof_system::tls::pin_of(&ca).unwrap();
        site.edit(
            "nodeproof.yaml",
            "\"mode\":",
            &format!("kubeconfig: '{}', \"mode\":", cluster.path("verifier.conf").display()),
        );
        site.edit("nodeproof.yaml", "\"pki\":", &format!("{keys} \"pki\":"));
        self.enforced.install_rbac();
        let ledger = || {
            self.enforced.cluster.kubectl("get nodeledgers ledger").code == Some(0)
                || self.enforced.site.run("ledger create").code == Some(0)
        };
        wait_until("there is a ledger", ledger);
    }

    /// Runs `init` for AWS in us-east-1, with the role `nodes` and the role in kOps's recordings.
    pub fn init_on_aws(&mut self, aws: &FakeAws, host: &str, keys: &str) {
        let provider = json!({ "aws": { "nodesRoles": ["nodes", "nodes.demo.example.com"], "Region": "us-east-1" } });
        self.init(
            &self.controller.config("aws", provider),
            &format!("--set account={ACCOUNT} --set vpc={}", fake_aws::VPC),
            keys,
        );
        aws.state().tags = vec![
            ("KubernetesCluster", CLUSTER.into()),
            ("kops.k8s.io/instancegroup", "nodes".into()),
        ];
        let (site, url) = (&mut self.enforced.site, format!("'http://{host}:{}'", aws.port()));
        site.configure(&format!("aws: [{{account: '{ACCOUNT}', region: us-east-1, insecure_http: true, sts_endpoint: {url}, ec2_endpoint: {url}}}]\n"));
        site.environment =
            vec![("AWS_ACCESS_KEY_ID", "AKIA".into()), ("AWS_SECRET_ACCESS_KEY", "x".into())];
    }

    /// Stores a Host, under a minimal version of kOps's CustomResourceDefinition.
    pub fn add_host(&self, host: &Value) {
        let version = json!({ "name": "v1alpha2", "served": true, "storage": true, "schema": { "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } } });
        let spec = json!({ "group": "kops.k8s.io", "scope": "Namespaced", "names": { "kind": "Host", "plural": "hosts" }, "versions": [version] });
        let metadata = json!({ "name": "hosts.kops.k8s.io", "annotations": { "api-approved.kubernetes.io": "unapproved" } });
        self.enforced.cluster.apply(&json!({ "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec })).assert_success();
        wait_until("the Host is stored", || self.enforced.cluster.apply(host).code == Some(0));
    }
}

/// Returns a function that signs tokens with a fake instance's role, for `FakeAws` on the hub.
pub fn aws_token(aws: &FakeAws, number: u32) -> impl Fn(&[u8]) -> String + Send + Sync + 'static {
    let mut credentials = FakeAws::identity(number).1;
    credentials.secret = sigv4::SECRET.into();
    let host = format!("{HUB}:{}", aws.port());
    move |body| sigv4::token(&credentials, &host, "us-east-1", body)
}
