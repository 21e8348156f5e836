//! The public API of one crate and of the driver crates below it, read from rustdoc's JSON.

use std::collections::{BTreeMap, HashSet, VecDeque};

use anyhow::{Context, Result, ensure};
use rustdoc_types::{Crate, GenericBound, Id, Impl, Item, ItemEnum, Trait, Type};

/// Where an item is defined, such as `core::ops::range::Range`. Unlike an [`Id`], it means the
/// same in every crate.
pub type Key = String;

/// The key of the item that `id` stands for in `krate`.
pub fn key(krate: &Crate, id: Id) -> Option<Key> {
    Some(krate.paths.get(&id)?.path.join("::"))
}

/// The items that `ids` stand for, less those that are not public.
pub fn items<'a>(krate: &'a Crate, ids: &'a [Id]) -> impl Iterator<Item = &'a Item> {
    ids.iter().filter_map(|id| krate.index.get(id))
}

/// The `impl` blocks that are written or derived in `krate`, in a fixed order.
pub fn impls(krate: &Crate) -> impl Iterator<Item = (&Item, &Impl)> {
    let mut items: Vec<_> = krate.index.values().filter(|item| item.crate_id == 0).collect();
    items.sort_by_key(|item| item.id);
    items.into_iter().filter_map(|item| match &item.inner {
        ItemEnum::Impl(it) if !it.is_synthetic && it.blanket_impl.is_none() => Some((item, it)),
        _ => None,
    })
}

pub struct Api<'a> {
    crates: Vec<&'a Crate>,
    /// The shortest path by which a user can name each item.
    public: BTreeMap<Key, String>,
    pub traits: BTreeMap<Key, (&'a Crate, &'a Trait)>,
    implementations: BTreeMap<Key, Vec<(&'a Crate, &'a Impl)>>,
}

impl<'a> Api<'a> {
    pub fn new(crates: Vec<&'a Crate>) -> Self {
        let (public, traits, implementations) = Default::default();
        let mut api = Self { crates: crates.clone(), public, traits, implementations };
        for krate in crates {
            api.walk(krate);
            for item in krate.index.values().filter(|item| item.crate_id == 0) {
                if let (ItemEnum::Trait(it), Some(key)) = (&item.inner, key(krate, item.id)) {
                    api.traits.insert(key, (krate, it));
                }
            }
            for (_, it) in impls(krate) {
                if let Some(key) = it.trait_.as_ref().and_then(|path| key(krate, path.id)) {
                    api.implementations.entry(key).or_default().push((krate, it));
                }
            }
        }
        api
    }

    /// Follows modules and re-exports outwards from the crate's root.
    fn walk(&mut self, krate: &Crate) {
        let mut seen = HashSet::new();
        let mut modules = VecDeque::from([(krate.root, crate_name(krate).to_owned())]);
        while let Some((id, prefix)) = modules.pop_front() {
            let Some(Item { inner: ItemEnum::Module(module), .. }) = krate.index.get(&id) else {
                continue;
            };
            if !seen.insert(id) {
                continue;
            }
            for item in items(krate, &module.items) {
                let (id, name) = match (&item.inner, &item.name) {
                    (ItemEnum::Use(import), _) if import.is_glob => {
                        import.id.inspect(|&id| modules.push_front((id, prefix.clone())));
                        continue;
                    }
                    (ItemEnum::Use(import), _) => (import.id, &import.name),
                    (ItemEnum::Module(module), _) if module.is_stripped => continue,
                    (_, Some(name)) => (Some(item.id), name),
                    (_, None) => continue,
                };
                let Some(id) = id else { continue };
                let path = format!("{prefix}::{}", identifier(name));
                modules.push_back((id, path.clone()));
                // A module or macro may share its key with a function or type.
                let kind = krate.paths.get(&id).map(|summary| summary.kind);
                use rustdoc_types::ItemKind::{Macro, Module};
                if let (Some(key), false) = (key(krate, id), matches!(kind, Some(Macro | Module))) {
                    self.public.entry(key).or_insert(path);
                }
            }
        }
    }

    /// Whether a driver crate defines the item.
    pub fn is_ours(&self, key: &str) -> bool {
        self.crates.iter().any(|krate| key.split("::").next() == Some(crate_name(krate)))
    }

    /// A path by which another crate can name the item.
    pub fn path(&self, key: &str) -> Result<String> {
        if let Some(path) = self.public.get(key) {
            return Ok(path.clone());
        }
        ensure!(!self.is_ours(key), "{key} is part of the API but is not exported");
        // Other crates define items in private modules, and export them higher up.
        let segments: Vec<_> = key.split("::").collect();
        let (name, modules) = segments.split_last().context("an empty path")?;
        let public_depth = match modules {
            ["zerocopy", ..] | ["core", "sync", ..] => modules.len(),
            ["core" | "smoltcp", ..] => 2,
            _ => 1,
        };
        Ok(format!("{}::{name}", modules[..public_depth.min(modules.len())].join("::")))
    }

    pub fn implementations(&self, key: &str) -> &[(&'a Crate, &'a Impl)] {
        self.implementations.get(key).map_or(&[], Vec::as_slice)
    }

    fn has_blanket_impl(&self, key: &str) -> bool {
        self.implementations(key).iter().any(|(_, it)| matches!(it.for_, Type::Generic(_)))
    }

    /// Whether this is a driver's trait that `Opaque` can implement, as a host would. The others
    /// are sealed, implemented for every type, or have constants.
    pub fn is_open(&self, trait_key: &str) -> bool {
        let Some(&(krate, it)) = self.traits.get(trait_key) else { return false };
        let needs_value =
            |item: &Item| matches!(item.inner, ItemEnum::AssocConst { value: None, .. });
        let can_be_met = |bound: &GenericBound| match bound {
            GenericBound::TraitBound { trait_, .. } => key(krate, trait_.id).is_some_and(|key| {
                !self.is_ours(&key) || self.is_open(&key) || self.has_blanket_impl(&key)
            }),
            _ => true,
        };
        self.public.contains_key(trait_key)
            && !self.has_blanket_impl(trait_key)
            && it.generics.params.is_empty()
            && !items(krate, &it.items).any(needs_value)
            && it.bounds.iter().all(can_be_met)
    }
}

fn crate_name(krate: &Crate) -> &str {
    krate.index[&krate.root].name.as_deref().unwrap_or_default()
}

/// A name as it must be written, since rustdoc leaves out the `r#` of a keyword.
pub fn identifier(name: &str) -> String {
    const KEYWORDS: [&str; 9] =
        ["type", "match", "mod", "ref", "in", "gen", "loop", "final", "async"];
    format!("{}{name}", if KEYWORDS.contains(&name) { "r#" } else { "" })
}
