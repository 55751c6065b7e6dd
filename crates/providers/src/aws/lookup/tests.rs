use nodeproof_protocol::Bytes;

use super::*;
use crate::Provider;
use crate::aws::document::tests::{DOCUMENT, keys};
use nodeproof_decision::LookupResult;
use nodeproof_protocol::ReasonCode;
use std::sync::Mutex;
use tokio::time::{Instant, sleep};

pub fn scope() -> Scope {
    let region: AwsRegion = "eu-west-1".parse().unwrap();
    Scope {
        account: "123456789012".parse().unwrap(),
        partition: "aws".into(),
        sts: StsEndpoint { url: "http://[::1]:1".parse().unwrap(), signing_region: region.clone() },
        region,
        document_keys: Some(keys()),
        needs_roles: true,
        needs_endorsement_keys: false,
        ec2_calls_per_second: 10,
        sts_calls_per_second: 500,
        access: Access::default(),
    }
}

fn evidence(key: &str, document: Option<&[u8]>) -> Evidence {
    Evidence::Aws(AwsEvidence {
        access_key_id: key.into(),
        session_token: "token".into(),
        signature: "0".repeat(64),
        document: document.map(|bytes| Bytes(bytes.to_vec())),
    })
}

#[test]
fn junk_is_refused_offline_where_the_region_has_a_certificate() {
    const KEY: &str = "ASIA0123456789ABCDEF";
    let check = |scope: &Scope, id: &str, evidence: Evidence| {
        let claim = format!("aws/123456789012/eu-west-1/{id}").parse().unwrap();
        scope.check_offline(&claim, &evidence).err().map(|refusal| refusal.to_string())
    };
    let refusal = |id, evidence| check(&scope(), id, evidence).unwrap();

    assert_eq!(check(&scope(), "i-0000000a", evidence(KEY, Some(DOCUMENT))), None);
    assert!(refusal("i-0000000b", evidence(KEY, Some(DOCUMENT))).contains("i-0000000a"));
    assert!(refusal("i-0000000a", evidence(KEY, None)).contains("for eu-west-1 is missing"));
    assert!(refusal("i-0000000a", evidence("a, b", Some(DOCUMENT))).contains("SigV4"));
    assert!(refusal("i-0000000a", Evidence::Inventory).contains("SigV4"));

    let no_certificate = Scope { document_keys: None, ..scope() };
    assert_eq!(check(&no_certificate, "i-0000000b", evidence(KEY, None)), None);
}

struct TroubledIam;

#[async_trait]
impl Ec2 for TroubledIam {
    async fn endorsement_key(&self, _: &str, _: &str) -> Result<Option<Vec<u8>>, CallError> {
        Ok(None)
    }

    async fn describe(&self, _: &[String], _: Option<String>) -> Result<Ec2Page, CallError> {
        let instance = |id: &str, profile: &str| Ec2Instance {
            id: id.into(),
            owner: "123456789012".into(),
            profile_arn: format!("arn:aws:iam::123456789012:instance-profile/nodes/{profile}"),
            ..Default::default()
        };
        let instances = ["denied", "web", "silent", "mute", "dumb"].iter().zip('a'..);
        let instances = instances.map(|(profile, n)| instance(&format!("i-0000000{n}"), profile));
        Ok(Ec2Page { instances: instances.collect(), next: None })
    }

    async fn role_of(&self, profile: &str) -> Role {
        match profile {
            "web" => Ok(Some("worker".into())),
            "denied" => Err(CallError::Failed("no".into())),
            _ => std::future::pending().await,
        }
    }

    async fn own_account(&self) -> Result<String, CallError> {
        unreachable!()
    }
}

#[expect(deprecated, reason = "the verifier installs this one")]
fn aws(ec2: impl Ec2) -> Arc<Accounts> {
    let _ = rustls::crypto::ring::default_provider().install_default();
    scope().provider(ec2).unwrap().into()
}

#[tokio::test(start_paused = true)]
async fn trouble_with_iam_leaves_only_the_roles_of_those_profiles_unknown() {
    let aws = aws(TroubledIam);
    let look_up = async |id| {
        let claim = format!("aws/123456789012/eu-west-1/{id}").parse().unwrap();
        let Ok(LookupResult::Found(instance)) = aws.look_up(&claim).await else { panic!("{id}") };
        (instance.facts.get("role").cloned(), instance.unknown_facts.contains_key("role"))
    };
    assert_eq!(look_up("i-0000000a").await, (None, true));
    assert_eq!(look_up("i-0000000b").await, (Some("worker".into()), false));
    assert_eq!(look_up("i-0000000c").await, (None, true));
}

type Calls = Arc<Mutex<Vec<(Instant, usize)>>>;

/// Answers with `reply(number of earlier calls, IDs, token)`, after 30 ms.
struct Scripted<F>(Calls, F);

#[async_trait]
impl<F: Fn(usize, &[String], Option<String>) -> Result<Ec2Page, CallError> + Send + Sync + 'static>
    Ec2 for Scripted<F>
{
    async fn describe(&self, ids: &[String], token: Option<String>) -> Result<Ec2Page, CallError> {
        let earlier = self.0.lock().unwrap().len();
        self.0.lock().unwrap().push((Instant::now(), ids.len()));
        sleep(Duration::from_millis(30)).await;
        self.1(earlier, ids, token)
    }

    async fn role_of(&self, _: &str) -> Role {
        unreachable!()
    }

    async fn endorsement_key(&self, _: &str, _: &str) -> Result<Option<Vec<u8>>, CallError> {
        unreachable!()
    }

    async fn own_account(&self) -> Result<String, CallError> {
        unreachable!()
    }
}

fn start(
    reply: impl Fn(usize, &[String], Option<String>) -> Result<Ec2Page, CallError>
    + Send
    + Sync
    + 'static,
) -> (Arc<Accounts>, Calls) {
    let calls = Calls::default();
    (aws(Scripted(calls.clone(), reply)), calls)
}

fn page(terminated: &[String], next: Option<&str>) -> Result<Ec2Page, CallError> {
    let instance = |id: &String| Ec2Instance {
        id: id.clone(),
        state: "terminated".into(),
        ..Default::default()
    };
    Ok(Ec2Page {
        instances: terminated.iter().map(instance).collect(),
        next: next.map(String::from),
    })
}

fn look_up(
    aws: &Arc<Accounts>,
    n: u32,
) -> impl Future<Output = Result<LookupResult, Refusal>> + use<> {
    let (aws, claim) = (aws.clone(), scope().instance(&format!("i-{n:08x}")).unwrap().into());
    async move { aws.look_up(&claim).await }
}

fn gaps(calls: &Calls) -> Vec<u128> {
    calls.lock().unwrap().windows(2).map(|pair| (pair[1].0 - pair[0].0).as_millis()).collect()
}

#[tokio::test(start_paused = true)]
async fn joins_that_wait_together_share_rate_limited_calls_of_at_most_200() {
    let (aws, calls) = start(|_, ids, _| {
        page(&Vec::from_iter(ids.iter().filter(|id| *id != "i-00000007").cloned()), None)
    });
    let answers = futures_util::future::join_all((0..450).map(|n| look_up(&aws, n))).await;
    for (n, answer) in answers.into_iter().enumerate() {
        assert_eq!(
            answer,
            Ok(if n == 7 { LookupResult::NotListed } else { LookupResult::Terminated })
        );
    }
    let sizes = Vec::from_iter(calls.lock().unwrap().iter().map(|call| call.1));
    assert!(sizes.len() <= 4 && sizes.iter().all(|size| (1..=200).contains(size)), "{sizes:?}");
    assert!(gaps(&calls).iter().all(|gap| *gap >= 100));
}

#[tokio::test(start_paused = true)]
async fn a_storm_fills_its_calls_and_a_lone_join_after_it_does_not_wait() {
    let (aws, calls) = start(|_, ids, _| page(ids, None));
    let mut joins = JoinSet::new();
    for n in 0..5000 {
        joins.spawn(look_up(&aws, n));
        sleep(Duration::from_millis(2)).await;
    }
    assert!(joins.join_all().await.iter().all(Result::is_ok));
    assert!(calls.lock().unwrap().len() <= 28);

    sleep(Duration::from_secs(1)).await;
    let start = Instant::now();
    look_up(&aws, 1).await.unwrap();
    assert_eq!(start.elapsed(), Duration::from_millis(30));
}

#[tokio::test(start_paused = true)]
async fn a_request_never_gets_the_answer_of_a_call_that_began_before_it() {
    let (aws, _) = start(|earlier, ids, _| page(if earlier == 0 { &[] } else { ids }, None));
    let late = async {
        sleep(Duration::from_millis(10)).await;
        look_up(&aws, 1).await
    };
    assert_eq!(
        tokio::join!(look_up(&aws, 1), late),
        (Ok(LookupResult::NotListed), Ok(LookupResult::Terminated))
    );
}

#[tokio::test(start_paused = true)]
async fn pages_are_followed_past_an_empty_one_and_half_a_list_is_an_error() {
    let (aws, _) = start(|earlier, ids, token| match (earlier, token) {
        (_, None) => page(&[], Some("more")),
        (1, Some(_)) => page(ids, Some("needless")),
        (3, Some(_)) => Err(CallError::Failed("boom".into())),
        (_, Some(_)) => page(&[], Some("for ever")),
    });
    assert_eq!(look_up(&aws, 1).await, Ok(LookupResult::Terminated));
    for _ in 0..2 {
        assert_eq!(look_up(&aws, 1).await.unwrap_err().code(), ReasonCode::CloudUnavailable);
    }
}

#[tokio::test(start_paused = true)]
async fn throttling_slows_the_calls_until_one_passes() {
    let (aws, calls) = start(|earlier, ids, _| match earlier {
        0..3 => Err(CallError::Throttled("RequestLimitExceeded".into())),
        _ => page(ids, None),
    });
    for attempt in 0..5 {
        let code = look_up(&aws, 1).await.err().map(|refusal| refusal.code());
        assert_eq!(code, (attempt < 3).then_some(ReasonCode::RateLimited));
    }
    // The timer rounds each wait up to a millisecond.
    assert_eq!(Vec::from_iter(gaps(&calls).iter().map(|gap| gap / 10 * 10)), [230, 430, 830, 100]);
}
