//! Works out which Ansible groups a host is in, and which group's variables take precedence.

use std::collections::{HashMap, HashSet};

use super::budget::Budget;
use super::value::{Value, Variables};

pub type Id = usize;

pub const ALL: Id = 0;
const UNGROUPED: Id = 1;

/// At run time, kubespray adds the members of the first group of each pair to the second.
const IMPLIED: [(&str, &str); 6] = [
    ("kube-master", "kube_control_plane"),
    ("kube-node", "kube_node"),
    ("calico-rr", "calico_rr"),
    ("kube_control_plane", "k8s_cluster"),
    ("kube_node", "k8s_cluster"),
    ("calico_rr", "k8s_cluster"),
];

pub struct Groups {
    all: Vec<Group>,
    by_name: HashMap<String, Id>,
}

#[derive(Default)]
pub struct Group {
    pub name: String,
    /// Whether a file defines the group, rather than only referring to it.
    pub is_defined: bool,
    pub parents: HashSet<Id>,
    pub variables: Variables,
    depth: usize,
}

impl Default for Groups {
    fn default() -> Self {
        let mut groups = Self { all: Vec::new(), by_name: HashMap::new() };
        for name in ["all", "ungrouped"] {
            groups.define(name);
        }
        groups
    }
}

impl std::ops::Index<Id> for Groups {
    type Output = Group;

    fn index(&self, id: Id) -> &Group {
        &self.all[id]
    }
}

impl std::ops::IndexMut<Id> for Groups {
    fn index_mut(&mut self, id: Id) -> &mut Group {
        &mut self.all[id]
    }
}

impl Groups {
    pub fn id(&mut self, name: &str) -> Id {
        self.by_name.get(name).copied().unwrap_or_else(|| {
            self.by_name.insert(name.into(), self.all.len());
            self.all.push(Group { name: name.into(), ..Group::default() });
            self.all.len() - 1
        })
    }

    pub fn define(&mut self, name: &str) -> Id {
        let id = self.id(name);
        self[id].is_defined = true;
        id
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Computes each group's depth, which is its longest path up to `all`. Call this after every
    /// file has been read.
    pub fn finish(&mut self) {
        for name in IMPLIED.iter().flat_map(|(member, group)| [member, group]) {
            self.id(name);
        }
        let mut children = vec![Vec::new(); self.len()];
        for (id, group) in self.all.iter_mut().enumerate().skip(1) {
            group.parents.insert(ALL);
            group.parents.iter().for_each(|parent| children[*parent].push(id));
        }
        let mut waiting = Vec::from_iter(self.all.iter().map(|group| group.parents.len()));
        let mut ready = vec![ALL];
        while let Some(parent) = ready.pop() {
            for &child in &children[parent] {
                self[child].depth = self[child].depth.max(self[parent].depth + 1);
                waiting[child] -= 1;
                ready.extend((waiting[child] == 0).then_some(child));
            }
        }
    }

    /// Returns the `direct` groups and their ancestors except `all`, highest variable precedence
    /// first.
    pub fn lineage(&self, direct: &[Id], budget: &Budget) -> Vec<Id> {
        let mut found = HashSet::from([ALL, UNGROUPED]);
        let mut add = |from: &[Id], lineage: &mut Vec<Id>| {
            let mut next = from.to_vec();
            while let Some(id) = next.pop() {
                budget.work(8);
                if found.insert(id) {
                    lineage.push(id);
                    next.extend(&self[id].parents);
                }
            }
        };
        let mut lineage = Vec::new();
        add(direct, &mut lineage);
        for (member, group) in IMPLIED {
            if lineage.contains(&self.by_name[member]) {
                add(&[self.by_name[group]], &mut lineage);
            }
        }
        lineage.extend(lineage.is_empty().then_some(UNGROUPED));
        lineage.sort_by_cached_key(|id| {
            std::cmp::Reverse((self[*id].depth, self[*id].priority(), &self[*id].name))
        });
        lineage
    }
}

impl Group {
    fn priority(&self) -> i64 {
        match self.variables.get("ansible_group_priority") {
            Some((Value::Text(number), _)) => number.parse().unwrap_or(1),
            _ => 1,
        }
    }
}
