//! The verifier finds its own credentials where each cloud's tools keep them.

use serde_json::json;

use super::*;

/// This holds environment variables, the name of a file in the site's directory (which is also
/// `HOME`), and the file's content. `@` stands for that directory, and `URL` for the fake's URL.
type Way<'a> = (&'a [(&'static str, &'a str)], &'a str, &'a str);

#[track_caller]
fn assert_each_way_works(vendor: Arc<dyn Vendor>, ways: &[Way]) {
    let mut scene = Scene::bare(vendor);
    scene.configure("", "");
    let (home, url) = (scene.site.path("").display().to_string(), scene.cloud.world().url.clone());
    let fill = |text: &str| text.replace('@', &home).replace("URL", &url);
    for (variables, file, content) in ways {
        let variables = variables.iter().chain(&[("HOME", "@")]);
        scene.site.environment = variables.map(|(name, value)| (*name, fill(value))).collect();
        std::fs::create_dir_all(scene.site.path(file).parent().unwrap()).unwrap();
        scene.site.write(file, &fill(content));
        scene.cloud.world().calls.clear();
        assert_eq!(
            scene.site.run("check").code,
            Some(0),
            "{:?} {file}: {:?}",
            scene.site.environment,
            scene.site.run("check")
        );
        assert!(!scene.cloud.world().calls.is_empty());
        std::fs::remove_file(scene.site.path(file)).unwrap();
    }
}

#[test]
fn a_token_comes_from_the_variable_that_the_cloud_s_tools_read() {
    assert_each_way_works(Arc::new(Hetzner), &[(&[("HCLOUD_TOKEN", "s3cret-1")], "x", "")]);
    for name in ["DIGITALOCEAN_ACCESS_TOKEN", "DO_ACCESS_TOKEN"] {
        assert_each_way_works(Arc::new(DigitalOcean), &[(&[(name, "s3cret-1")], "x", "")]);
    }
    for name in ["LINODE_TOKEN", "LINODE_API_TOKEN"] {
        assert_each_way_works(Arc::new(Linode), &[(&[(name, "s3cret-1")], "x", "")]);
    }
    let profiles = "secret_key: no\nactive_profile: b\nprofiles: {a: {secret_key: s3cret-1}, b: {secret_key: no}}";
    assert_each_way_works(
        Arc::new(Scaleway),
        &[
            (&[("SCW_SECRET_KEY", "s3cret-1")], "x", ""),
            (&[], ".config/scw/config.yaml", "access_key: SCW1\nsecret_key: s3cret-1"),
            (&[("SCW_CONFIG_PATH", "@scw.yaml"), ("SCW_PROFILE", "a")], "scw.yaml", profiles),
        ],
    );

    let scene = Scene::bare(Arc::new(Hetzner));
    scene.configure("", "");
    scene.site.run("check").fails(1, "no token: set token_file, or HCLOUD_TOKEN");
}

#[test]
fn gce_takes_a_key_gcloud_s_file_or_the_vm_s_own_account() {
    let user = json!({ "type": "authorized_user", "client_id": "1", "client_secret": "cs", "refresh_token": "s3cret-1", "token_uri": "URL/token" }).to_string();
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "s3cret-1\n").unwrap();
    let federation = json!({
        "type": "external_account", "token_url": "URL/token", "credential_source": { "file": token.path() },
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/k",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
    }).to_string();
    assert_each_way_works(
        Arc::new(Gce::default()),
        &[
            (&[("GOOGLE_APPLICATION_CREDENTIALS", "@user.json")], "user.json", &user),
            (&[], ".config/gcloud/application_default_credentials.json", &user),
            (
                &[("GOOGLE_APPLICATION_CREDENTIALS", "@federation.json")],
                "federation.json",
                &federation,
            ),
            (&[], "x", ""),
        ],
    );

    // If the configured file is unusable, the verifier must not fall back to the VM's identity.
    let scene = Scene::new(Arc::new(Gce::default()));
    scene.site.write("credentials", r#"{"type": "external_account", "audience": "s3cret"}"#);
    assert!(!scene.site.run("check").fails(1, "credentials: ").contains("s3cret"));

    let by_url =
        r#"{"type": "external_account", "credential_source": {"url": "http://198.18.0.9/"}}"#;
    scene.site.write("credentials", by_url);
    scene.site.run("check").fails(1, "only a credential_source with a `file`");

    let user = json!({ "type": "authorized_user", "client_id": "1", "client_secret": "cs", "refresh_token": "r", "token_uri": "http://127.0.0.1:1/token" });
    scene.site.write("credentials", &user.to_string());
    scene.site.run("check").fails(1, "Connection refused");
}

#[test]
fn azure_takes_a_secret_a_federated_token_or_the_vm_s_identity() {
    let (tenant, client) = (("AZURE_TENANT_ID", "tenant"), ("AZURE_CLIENT_ID", "client"));
    assert_each_way_works(
        Arc::new(Azure::new(Mode::Plain)),
        &[
            (&[tenant, client, ("AZURE_CLIENT_SECRET", "s3cret-1")], "x", ""),
            (&[tenant, client, ("AZURE_FEDERATED_TOKEN_FILE", "@token")], "token", "jwt\n"),
            (&[client], "x", ""),
        ],
    );
}

#[test]
fn alibaba_takes_keys_an_oidc_token_a_profile_or_the_instance_s_role() {
    let role = json!({ "current": "a", "profiles": [{ "name": "a", "mode": "EcsRamRole", "ram_role_name": "verifier" }] });
    assert_each_way_works(
        Arc::new(Alibaba::default()),
        &[
            (
                &[
                    ("ALIBABA_CLOUD_ACCESS_KEY_ID", "LTAI1"),
                    ("ALIBABA_CLOUD_ACCESS_KEY_SECRET", "s3cret-1"),
                ],
                "x",
                "",
            ),
            (
                &[
                    ("ALIBABA_CLOUD_OIDC_TOKEN_FILE", "@token"),
                    ("ALIBABA_CLOUD_ROLE_ARN", "r"),
                    ("ALIBABA_CLOUD_OIDC_PROVIDER_ARN", "p"),
                ],
                "token",
                "jwt",
            ),
            (&[], ".aliyun/config.json", &role.to_string()),
            (&[], "x", ""),
        ],
    );
}

#[test]
fn openstack_takes_an_rc_file_s_variables_or_clouds_yaml() {
    let (url, region) = (("OS_AUTH_URL", "URL/identity"), ("OS_REGION_NAME", "One"));
    let clouds = "clouds: {a: {}, b: {region_name: One, interface: public, auth: {auth_url: 'URL/identity/v3/', username: verifier, user_domain_name: Default, password: s3cret-1}}}";
    assert_each_way_works(
        Arc::new(OpenStack),
        &[
            (
                &[
                    url,
                    region,
                    ("OS_APPLICATION_CREDENTIAL_ID", "app"),
                    ("OS_APPLICATION_CREDENTIAL_SECRET", "s3cret-1"),
                ],
                "x",
                "",
            ),
            (
                &[
                    url,
                    region,
                    ("OS_USERNAME", "verifier"),
                    ("OS_USER_DOMAIN_NAME", "Default"),
                    ("OS_PASSWORD", "s3cret-1"),
                ],
                "x",
                "",
            ),
            (&[("OS_CLOUD", "b")], ".config/openstack/clouds.yaml", clouds),
        ],
    );

    let scene @ Scene { site, .. } = &Scene::new(Arc::new(OpenStack));
    site.edit("credentials", "s3cret-1", "in-the-other-file");
    site.run("check").fails(1, "401");
    site.write("secure.yaml", "clouds: {lab: {auth: {application_credential_secret: s3cret-1}}}");
    site.run("check").assert_success();
    site.edit("credentials", "region_name: One,", "");
    site.run("check").fails(1, "has 2 public endpoints for compute; set `region`");
    // A URL from a profile or a catalog must use TLS too.
    scene.cloud.world().public_calls.clear();
    site.edit("nodeproof.yaml", "insecure_http: true,", "");
    assert_eq!(site.run("check").code, Some(1));
    assert_eq!(scene.cloud.world().public_calls.len(), 0);
}

#[test]
fn a_session_is_renewed_before_it_expires_and_again_if_it_is_withdrawn() {
    let vendors: [Arc<dyn Vendor>; 4] = [
        Arc::new(Gce::default()),
        Arc::new(Azure::new(Mode::Plain)),
        Arc::new(Alibaba::default()),
        Arc::new(OpenStack),
    ];
    std::thread::scope(|threads| {
        for vendor in vendors {
            threads.spawn(|| {
                let scene = if vendor.traits().provider == "openstack" {
                    Scene::new(vendor)
                } else {
                    let bare = Scene::bare(vendor);
                    bare.configure("", "");
                    bare
                };
                scene.cloud.world().session_life = Duration::from_secs(6);
                let (_verifier, machine) = (scene.site.serve(), scene.launch(Vm::new(1)));
                machine.join().assert_success();
                scene.cloud.world().session_life = Duration::from_secs(3600);
                std::thread::sleep(Duration::from_millis(6500));
                machine.renew().assert_success();
                assert_eq!(scene.cloud.world().turned_away, 0);

                std::thread::sleep(Duration::from_millis(2100));
                scene.cloud.world().sessions.clear();
                machine.renew().assert_success();
                assert_eq!(scene.cloud.world().turned_away, 1);
            });
        }
    });
}
