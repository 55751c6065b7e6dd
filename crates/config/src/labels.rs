//! Validates a group's labels and taints.

use nodeproof_decision::{LabelRules, Taint};
use nodeproof_protocol::{LabelKey, LabelValue, Labels};
use nodeproof_system::Error;

use crate::file::{Group, Kubernetes};
use crate::yaml::{Source, Spanned};

pub fn rules(
    source: &Source,
    group: &Group,
    kubernetes: Option<&Kubernetes>,
) -> Result<LabelRules, Error> {
    let mut rules =
        LabelRules { hides_zone: group.zone_label == Some(false), ..LabelRules::default() };
    let no_cluster = "only a verifier with a `kubernetes` section can label Nodes. Add one";
    if let Some(labels) = &group.labels {
        kubernetes.ok_or_else(|| source.error(labels, no_cluster))?;
        rules.set = trusted(source, labels)?;
    }
    if let Some(patterns) = &group.allowed_labels {
        kubernetes.ok_or_else(|| source.error(patterns, no_cluster))?;
        rules.allowed = source.each(patterns, |text| {
            LabelRules::pattern(text)
                .map_err(|cause| format!("{text:?} is not a regular expression: {cause}"))
        })?;
    }
    for (typed, is_for_startup) in [(&group.taints, false), (&group.startup_taints, true)] {
        let Some(typed) = typed else { continue };
        let problem = "only a webhook can taint a Node as it is created. Add `kubernetes.webhooks`";
        kubernetes
            .and_then(|kubernetes| kubernetes.webhooks.as_ref())
            .ok_or_else(|| source.error(typed, problem))?;
        let taints = if is_for_startup { &mut rules.startup_taints } else { &mut rules.taints };
        *taints = source.each(typed, str::parse::<Taint>)?;
        // Kubernetes rejects a Node that has two taints with the same key and effect.
        let all = [&rules.taints[..], &rules.startup_taints].concat();
        let repeats = |(at, a): (usize, &Taint)| {
            all[..at].iter().any(|b| (&a.key, a.effect) == (&b.key, b.effect))
        };
        if all.iter().enumerate().any(repeats) {
            return Err(source.error(typed, "two taints have the same key and effect. Remove one"));
        }
    }
    if kubernetes.is_some() && group.name.value.as_str().parse::<LabelValue>().is_err() {
        return Err(source.error(
            &group.name,
            "a group's name becomes a label, so it must end in a letter or digit",
        ));
    }
    Ok(rules)
}

fn trusted(source: &Source, typed: &Spanned<Labels>) -> Result<Labels, Error> {
    let domain = LabelKey::TRUSTED_DOMAIN;
    let mut labels = Labels::new();
    for (key, value) in &typed.value {
        let full = if key.is_trusted() { Ok(key.clone()) } else { LabelKey::trusted(key.as_str()) };
        let full = full.map_err(|_| {
            source.error(
                typed,
                format!(
                    "a kubelet could forge {key}. Write a plain name, which goes under {domain}/"
                ),
            )
        })?;
        if LabelRules::VERIFIED
            .iter()
            .chain(&[LabelRules::STATE, LabelRules::UNATTESTED])
            .any(|name| LabelKey::trusted(name).as_ref() == Ok(&full))
        {
            return Err(
                source.error(typed, format!("nodeproof sets {full} itself. Use another name"))
            );
        }
        if labels.insert(full.clone(), value.clone()).is_some() {
            return Err(source.error(typed, format!("{full} is given twice. Remove one")));
        }
    }
    Ok(labels)
}
