//! Runs a script as root on a node, in a pod that is deleted afterwards.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, ListParams};
use nodeproof_protocol::{AuditId, printable};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cluster::{call, find};
use crate::nodes::RunningNode;
use crate::objects::{name_of, ours, reference, text};
use crate::{Cluster, Error};

const NAMESPACE: &str = "kube-system";
const POLL: Duration = Duration::from_secs(1);

impl Cluster {
    /// Returns an image that the cluster trusts already, and that its nodes have or can pull. None of
    /// its programs is run.
    pub async fn system_image(&self) -> Result<Option<String>, Error> {
        let proxy =
            self.get(&reference("apps/v1", "DaemonSet", Some(NAMESPACE), "kube-proxy")).await?;
        let image = |spec: &Value| spec["containers"][0]["image"].as_str().map(String::from);
        if let Some(image) = proxy.and_then(|proxy| image(&proxy["spec"]["template"]["spec"])) {
            return Ok(Some(image));
        }
        // The API server's pods are not asked, because any kubelet can create a mirror pod like them.
        let map = self
            .get(&reference("v1", "ConfigMap", Some(NAMESPACE), "kubeadm-config"))
            .await?
            .unwrap_or_default();
        let config: Value =
            serde_saphyr::from_str(text(&map["data"]["ClusterConfiguration"])).unwrap_or_default();
        let parts = config["imageRepository"].as_str().zip(config["kubernetesVersion"].as_str());
        Ok(parts.map(|(repository, version)| format!("{repository}/kube-apiserver:{version}")))
    }

    /// An error is the end of the script's output, or the reason why the script did not run.
    pub async fn run_on(
        &self,
        node: &RunningNode,
        image: &str,
        script: &str,
        time_limit: Duration,
    ) -> Result<(), String> {
        let pod = pod(node, image, script, time_limit);
        let ran = async {
            self.create(&pod).await.map_err(|error| error.to_string())?;
            self.wait_for_end(&pod, Instant::now() + time_limit).await
        };
        let ran = ran.await;
        let _has_a_deadline = self.delete_pod(name_of(&pod)).await;
        ran
    }

    /// Deletes the pods that an interrupted command left.
    pub async fn delete_leftover_pods(&self) -> Result<(), Error> {
        let own =
            ListParams::default().labels("nodeproof.io/script").fields("status.phase!=Running");
        call(self.pods().delete_collection(&DeleteParams::default().grace_period(0), &own))
            .await
            .map(drop)
    }

    async fn wait_for_end(&self, pod: &Value, deadline: Instant) -> Result<(), String> {
        let mut why = "its kubelet did not start the pod".to_owned();
        while Instant::now() < deadline {
            sleep(POLL).await;
            let Ok(Some(Value::Object(now))) = self.get(pod).await else { continue };
            let status = now.get("status").unwrap_or(&Value::Null);
            let state = &status["containerStatuses"][0]["state"];
            let messages =
                [&state["terminated"]["message"], &state["waiting"]["message"], &status["message"]];
            if let Some(last) =
                messages.iter().find_map(|message| text(message).trim().lines().last())
            {
                why = printable(last);
            } else if state["running"].is_object() {
                why = "the script did not end in time".into();
            }
            match text(&status["phase"]) {
                "Succeeded" => return Ok(()),
                "Failed" => break,
                _ => {}
            }
        }
        Err(why)
    }

    async fn delete_pod(&self, name: &str) -> Result<(), Error> {
        find(self.pods().delete(name, &DeleteParams::default().grace_period(0))).await.map(drop)
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }
}

/// The pod runs the host's own `nsenter`, so that no image has to be built and pushed for it.
fn pod(node: &RunningNode, image: &str, script: &str, time_limit: Duration) -> Value {
    let directories =
        ["usr", "lib"].into_iter().chain((node.architecture == "amd64").then_some("lib64"));
    let volume = |name| json!({ "name": name, "hostPath": { "path": format!("/{name}"), "type": "Directory" } });
    let mount = |name| json!({ "name": name, "mountPath": format!("/{name}"), "readOnly": true });
    let container = json!({
        "name": "script",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        // Kubernetes would expand $(NAME).
        "command": ["/usr/bin/nsenter", "--target=1", "--mount", "--uts", "--ipc", "/bin/sh", "-c", script.replace('$', "$$")],
        "env": [{ "name": "PATH", "value": "/opt/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" }],
        "securityContext": { "privileged": true, "runAsUser": 0 },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": Value::from_iter(directories.clone().map(mount)),
    });
    let spec = json!({
            "nodeName": node.name,
            "hostNetwork": true,
            "hostPID": true,
    // A kubelet that is short of disk or memory admits only critical pods.
    "priorityClassName": "system-node-critical",
            "dnsPolicy": "Default",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": time_limit.as_secs().max(1),
            "tolerations": [{ "operator": "Exists" }],
            "volumes": Value::from_iter(directories.map(volume)),
            "containers": [container],
        });
    let name = format!("nodeproof-{}", AuditId::fresh());
    let mut pod = ours(reference("v1", "Pod", Some(NAMESPACE), &name), json!({ "spec": spec }));
    pod["metadata"]["labels"]["nodeproof.io/script"] = "true".into();
    pod
}
