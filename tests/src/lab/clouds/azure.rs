//! This fake serves Resource Manager, Entra's token endpoint, and Microsoft's repository of
//! intermediate certificates. The signer's issuer is only in that repository.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Answer, Call, Signer, Traits, Vendor, Vm, World, uuid};
use crate::Site;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Plain,
    Flexible,
    Uniform,
}

pub struct Azure {
    mode: Mode,
    pub root: Signer,
    pub issuer: Signer,
    pub signer: Signer,
}

impl Azure {
    pub fn new(mode: Mode) -> Self {
        let root = Signer::new("Root", None, "");
        let issuer = Signer::new("Issuing-CA-07", Some(&root), "");
        Self {
            mode,
            signer: Self::leaf("westeurope.metadata.azure.com", &issuer, "Issuing%20CA%2007.crt"),
            root,
            issuer,
        }
    }

    /// Returns a signer whose certificate says that its issuer is published as `file`.
    pub fn leaf(name: &str, issuer: &Signer, file: &str) -> Signer {
        let extensions = [
            "basicConstraints=CA:FALSE".into(),
            "extendedKeyUsage=serverAuth,clientAuth".into(),
            format!("subjectAltName=DNS:{name}"),
            format!(
                "authorityInfoAccess=caIssuers;URI:http://www.microsoft.com/pkiops/certs/{file}"
            ),
        ];
        Signer::new(
            "metadata.azure.com",
            Some(issuer),
            &extensions.map(|one| format!("-addext {one} ")).concat(),
        )
    }

    pub fn document(vm: &Vm, nonce: &str) -> String {
        let times = json!({ "createdOn": "11/30/20 21:19:19 -0000", "expiresOn": "11/30/20 21:19:24 -0000" });
        json!({ "nonce": nonce, "vmId": uuid(2, vm.n), "subscriptionId": subscription(vm.is_foreign), "timeStamp": times, "sku": "13" }).to_string()
    }

    /// Returns the VM's resource path below `Microsoft.Compute/`.
    fn path(&self, vm: &Vm) -> String {
        match self.mode {
            Mode::Plain => format!("virtualMachines/{}", vm.name.replace('w', "W")),
            Mode::Flexible => format!("virtualMachines/Workers_{:08x}", vm.n),
            Mode::Uniform => format!("virtualMachineScaleSets/Workers/virtualMachines/{}", vm.n),
        }
    }

    pub fn id(&self, vm: &Vm) -> String {
        format!("{}/Microsoft.Compute/{}", providers(vm, "K8S-Nodes"), self.path(vm))
    }

    /// Every fifth plain VM has its interfaces in another resource group.
    fn nic_id(&self, vm: &Vm, name: &str) -> String {
        let group =
            if self.mode == Mode::Plain && vm.n.is_multiple_of(5) { "net" } else { "k8s-nodes" };
        match self.mode {
            Mode::Uniform => format!("{}/networkInterfaces/{name}", self.id(vm)),
            _ => format!(
                "{}/Microsoft.Network/networkInterfaces/{name}-{}",
                providers(vm, group),
                vm.n
            ),
        }
    }

    fn vm(&self, vm: &Vm, with_state: bool) -> Value {
        let reference = |name| match self.mode {
            Mode::Uniform => json!({ "id": self.nic_id(vm, name) }),
            _ => json!({ "id": self.nic_id(vm, name), "properties": { "primary": name == "own" } }),
        };
        let computer_name =
            if self.mode == Mode::Plain { "not-its-name".into() } else { vm.name.to_uppercase() };
        let mut properties = json!({
            "vmId": uuid(2, vm.n), "provisioningState": "Creating", "timeCreated": vm.started.strftime("%FT%T%.7f+00:00").to_string(),
            "hardwareProfile": { "vmSize": "Standard_D4s_v5" }, "osProfile": { "computerName": computer_name },
            "networkProfile": { "networkInterfaces": [reference("pods"), reference("own")] },
        });
        if self.mode == Mode::Flexible {
            properties["virtualMachineScaleSet"] = json!({ "id": format!("{}/Microsoft.Compute/virtualMachineScaleSets/Workers", providers(vm, "K8S-NODES")) });
        }
        if with_state {
            properties["instanceView"] = view(vm);
        }
        json!({ "id": self.id(vm), "location": "westeurope", "zones": ["2"], "tags": vm.pairs(), "properties": properties })
    }

    fn public_ip(&self, vm: &Vm) -> Value {
        let id = match self.mode {
            Mode::Uniform => format!(
                "{}/ipConfigurations/ipconfig/publicIPAddresses/pub",
                self.nic_id(vm, "own")
            ),
            _ => format!(
                "{}/Microsoft.Network/publicIPAddresses/pub-{}",
                providers(vm, "K8S-Nodes"),
                vm.n
            ),
        };
        json!({ "id": id, "properties": { "ipAddress": vm.public_address } })
    }

    fn nics(&self, vm: &Vm) -> [Value; 2] {
        let network = if vm.is_in_network { "Net" } else { "other" };
        let subnet = json!({ "id": format!("{}/Microsoft.Network/virtualNetworks/K8s/subnets/nodes", providers(vm, network)) });
        let ip = |address, primary| json!({ "name": "ipconfig", "properties": { "primary": primary, "privateIPAddress": address, "subnet": subnet } });
        let mut own = ip(vm.private(), true);
        own["properties"]["publicIPAddress"] = json!({ "id": self.public_ip(vm)["id"] });
        [("pods", vec![ip(Some(vm.pod_address), true)]), ("own", vec![ip(Some(vm.pod_address), false), own])]
            .map(|(name, ips)| json!({ "id": self.nic_id(vm, name).replace("K8S-Nodes", "k8s-NODES"), "properties": { "primary": name == "own", "ipConfigurations": ips } }))
    }
}

impl Vendor for Azure {
    fn traits(&self) -> Traits {
        const LIMITS: &[(u32, Duration)] = &[(250, Duration::from_secs(10))];
        let members = if self.mode == Mode::Plain {
            "tags: {role: worker}"
        } else {
            "scale_set: WORKERS, tags: {role: worker}"
        };
        Traits {
            provider: "azure",
            members,
            signs: true,
            has_unique_names: self.mode == Mode::Plain,
            limits: LIMITS,
            burst: 120,
        }
    }

    fn keys(&self, site: &Site, url: &str) -> String {
        site.write("azure-roots.crt", &self.root.pem());
        let metadata = url.trim_start_matches("http://");
        format!(
            "endpoint: '{url}', login_endpoint: '{url}', intermediates_endpoint: '{url}/certs', metadata_endpoint: '{metadata}', \
             subscription: {}, resource_group: K8s-Nodes, network: net/k8s, roots: azure-roots.crt",
            subscription(false)
        )
    }

    fn credentials(&self, world: &World) -> (&'static str, String) {
        (
            "tenant_id: tenant, client_id: client, client_secret_file: credentials",
            world.secret.clone(),
        )
    }

    fn identity(&self, vm: &Vm) -> [String; 3] {
        let path = self.path(vm);
        let place = path
            .replace("virtualMachineScaleSets/", "")
            .replace("virtualMachines/", "")
            .to_lowercase();
        let claim =
            format!("azure/{}/k8s-nodes/{place}/{}", subscription(vm.is_foreign), uuid(2, vm.n));
        [
            claim,
            vm.name.clone(),
            format!("azure://{}/Microsoft.Compute/{path}", providers(vm, "k8s-nodes")),
        ]
    }

    fn metadata(&self, vm: &Vm, call: &Call) -> Option<Answer> {
        let is_proper = call.header("metadata") == "true" && !call.query("api-version").is_empty();
        Some(Answer::json(match call.path.as_str() {
            "/metadata/instance/compute" if is_proper => {
                json!({ "resourceId": self.id(vm), "vmId": uuid(2, vm.n), "location": "westeurope" })
            }
            "/metadata/attested/document" if is_proper && call.query("nonce").len() <= 32 => {
                let document = Self::document(vm, &vm.bound(call.query("nonce"))[..32]);
                json!({ "encoding": "pkcs7", "signature": self.signer.pkcs7(&document, &[&self.signer]) })
            }
            _ => return None,
        }))
    }

    fn public(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let life = world.session_life.as_secs();
        let (is_known, life) = match call.path.as_str() {
            "/certs/Issuing%20CA%2007.crt" => return Some(Answer::text(&self.issuer.certificate)),
            path if path.starts_with("/certs/") => {
                return Some(Answer::text("<html>").with_status(404));
            }
            "/metadata/identity/oauth2/token" => (
                call.header("metadata") == "true"
                    && call.query("resource") == "https://management.azure.com/",
                json!(life.to_string()),
            ),
            "/tenant/oauth2/v2.0/token" => {
                let is_federated = call.form("client_assertion") == "jwt"
                    && call.form("client_assertion_type").ends_with(":jwt-bearer");
                let asked = ["grant_type", "client_id", "scope"].map(|key| call.form(key));
                let is_proper = asked
                    == ["client_credentials", "client", "https://management.azure.com/.default"];
                (
                    is_proper && (is_federated || call.form("client_secret") == world.secret),
                    json!(life),
                )
            }
            _ => return None,
        };
        Some(match is_known {
            true => Answer::json(
                json!({ "token_type": "Bearer", "access_token": world.open_session(), "expires_in": life, "expires_on": (jiff::Timestamp::now() + world.session_life).as_second().to_string(), "resource": "https://management.azure.com/" }),
            ),
            false => Answer::json(
                json!({ "error": "invalid_client", "error_description": "AADSTS7000222" }),
            )
            .with_status(401),
        })
    }

    fn is_authentic(&self, world: &World, call: &Call) -> bool {
        world.has_session(call.bearer())
    }

    fn api(&self, world: &mut World, call: &Call) -> Option<Answer> {
        let (path, vms, with_state) =
            (call.path.to_lowercase(), world.visible(), call.query("$expand") == "instanceView");
        if world.is_secret_foreign || call.query("api-version").is_empty() {
            return Some(self.error(403));
        }
        let directory = |id: &str| id.rsplit_once('/').unwrap().0.to_lowercase();
        let items: Vec<_> = match path.split_once("/providers/")? {
            (scope, "microsoft.compute/virtualmachines") if !scope.contains("/resourcegroups/") && call.query("statusOnly") == "true" => {
                vms.iter().map(|vm| json!({ "id": self.id(vm).to_uppercase(), "properties": { "instanceView": view(vm) } })).collect()
            }
            // A resource group's list call returns no states unless it filters by scale set.
            (_, "microsoft.compute/virtualmachines") if with_state => return Some(self.error(400)),
            (_, list) if list.ends_with("/virtualmachines") => vms.iter().filter(|vm| directory(&self.id(vm)) == path).map(|vm| self.vm(vm, with_state)).collect(),
            (_, "microsoft.compute/virtualmachinescalesets/workers/networkinterfaces") => vms.iter().flat_map(|vm| self.nics(vm)).collect(),
            (_, list) if list.ends_with("/publicipaddresses") => vms.iter().map(|vm| self.public_ip(vm)).collect(),
            (_, one) if one.contains("/publicipaddresses/") => {
                let is_it = |ip: &Value| ip["id"].as_str().unwrap().to_lowercase() == path;
                return vms.iter().map(|vm| self.public_ip(vm)).find(is_it).map(Answer::json);
            }
            (_, "microsoft.network/networkinterfaces") => vms.iter().filter(|vm| directory(&self.nic_id(vm, "")) == path).flat_map(|vm| self.nics(vm)).collect(),
            _ => {
                let vm = vms.iter().find(|vm| self.id(vm).to_lowercase() == path).map(|vm| self.vm(vm, with_state));
                let nic = || {
                    let is_it = |vm, name| self.nic_id(vm, name).to_lowercase() == path;
                    vms.iter().find_map(|vm| ["pods", "own"].iter().position(|name| is_it(vm, name)).map(|at| self.nics(vm)[at].clone()))
                };
                return vm.or_else(nic).map(Answer::json);
            }
        };
        let (items, next) = world.page(items, call.number("$skiptoken", 0), 500);
        let query = call.raw_query.split("&$skiptoken").next().unwrap();
        Some(Answer::json(
            json!({ "value": items, "nextLink": next.map(|at| format!("{}{}?{query}&$skiptoken={at}", world.url, call.path)) }),
        ))
    }

    fn error(&self, status: u16) -> Answer {
        let code = match status {
            400 => "InvalidParameter",
            401 => "ExpiredAuthenticationToken",
            403 => "AuthorizationFailed",
            404 => "ResourceNotFound",
            429 => "TooManyRequests",
            _ => "InternalServerError",
        };
        Answer::json(json!({ "error": { "code": code, "message": "It failed." } }))
            .with_status(status)
    }
}

fn subscription(is_foreign: bool) -> String {
    uuid(0, if is_foreign { 2 } else { 1 })
}

fn providers(vm: &Vm, group: &str) -> String {
    format!("/subscriptions/{}/resourceGroups/{group}/providers", subscription(vm.is_foreign))
}

fn view(vm: &Vm) -> Value {
    let power = if vm.is_running { "PowerState/running" } else { "PowerState/deallocated" };
    json!({ "statuses": [{ "code": "ProvisioningState/creating", "level": "Info" }, { "code": power, "level": "Info" }] })
}
