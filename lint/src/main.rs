//! A lint over the imports of the agent and the probes: none goes upward or in a circle, and the pure modules reach
//! nothing impure.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::ExitCode,
};

use syn::{Item, UseTree, visit::Visit};

/// Each may import those before it.
const LAYERS: [&str; 15] = [
    "model",
    "units",
    "advice",
    "policy",
    "placement",
    "config",
    "core",
    "paths",
    "sensors",
    "enforce",
    "export",
    "control",
    "scheduler",
    "driver",
    "cli",
];
const PURE: [&str; 6] = ["model", "units", "advice", "policy", "placement", "core"];
/// With neither I/O, a clock nor a thread. clippy.toml shuts out the few items in them that have.
const PURE_CRATES: [&str; 8] = ["anyhow", "bytesize", "clap", "foldhash", "humantime", "serde", "strum", "toml"];
const PURE_STD: [&str; 14] = [
    "array",
    "borrow",
    "cell",
    "cmp",
    "collections",
    "fmt",
    "hash",
    "iter",
    "mem",
    "num",
    "ops",
    "path",
    "str",
    "time",
];
/// Those that may name a scheduler: for its source, its table in the config, its commands, and its own folder.
const MAY_NAME_A_SCHEDULER: [&str; 4] = ["model", "config", "cli", "scheduler"];

/// The layers that decide for every scheduler alike. Not even a comment in them may have one of these words.
const SCHEDULER_NEUTRAL: [&str; 4] = ["advice", "policy", "placement", "core"];
const WORDS_OF_SCHEDULERS: [&str; 4] = ["condor", "startd", "classad", "slurm"];

type Words = Vec<String>;

/// What one file holds outside its tests.
#[derive(Default)]
struct File {
    /// By the name that each brings in, which is `*` for a glob.
    imports: Vec<(String, Words)>,
    /// Those of the imports that are not only passed on, and the paths in its code.
    paths: Vec<Words>,
    defined: BTreeSet<String>,
    text: String,
}

impl File {
    fn import(&mut self, tree: &UseTree, mut path: Words, is_passed_on: bool) {
        let name = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(&step.tree, path, is_passed_on);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(tree, path.clone(), is_passed_on));
            }
            UseTree::Glob(_) => "*".into(),
            UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.extend((ident != "self").then(|| ident.to_string()));
                if let UseTree::Rename(renamed) = tree {
                    renamed.rename.to_string()
                } else {
                    path[path.len() - 1].clone()
                }
            }
        };
        self.paths.extend((!is_passed_on).then(|| path.clone()));
        self.imports.push((name, path));
    }
}

impl Visit<'_> for File {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(&item.tree, Vec::new(), !matches!(item.vis, syn::Visibility::Inherited));
    }

    fn visit_item(&mut self, item: &Item) {
        self.defined.extend(match item {
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. })
            | Item::Const(syn::ItemConst { ident, .. })
            | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. }) => Some(ident.to_string()),
            _ => None,
        });
        syn::visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.extend(
            (path.segments.len() > 1).then(|| path.segments.iter().map(|step| step.ident.to_string()).collect()),
        );
        syn::visit::visit_path(self, path);
    }
}

struct Crate(BTreeMap<Words, File>);

enum Target {
    Own(Words),
    Foreign(Words),
}

impl Crate {
    /// A module that is only declared under `cfg(test)` is left out.
    fn read(&mut self, directory: &Path, module: Words) {
        let file = [directory.with_extension("rs"), directory.join("mod.rs")].into_iter().find(|file| file.exists());
        let Some(file) = file else { return };
        let whole = fs::read_to_string(file).expect("it is text");
        let text = whole.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default().to_owned();
        let mut parsed = File::default();
        parsed.visit_file(&syn::parse_file(&text).expect("it is Rust"));
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().trim_end_matches(".rs").to_owned();
            if name != "mod" && !text.contains(&format!("#[cfg(test)]\nmod {name};")) {
                self.read(&directory.join(&name), [module.clone(), vec![name]].concat());
            }
        }
        self.0.insert(module, File { text, ..parsed });
    }

    /// Follows a path, as `module` writes it, to the file that defines what it names.
    fn resolve(&self, module: &[String], path: &[String]) -> Target {
        let Some((first, rest)) = path.split_first() else { return Target::Own(module.into()) };
        let child = [module, std::slice::from_ref(first)].concat();
        let imports = || self.0.get(module).into_iter().flat_map(|file| &file.imports);
        let in_a_glob = || {
            let globs = imports().filter(|(name, _)| name == "*").map(|(_, path)| [module, path].concat());
            globs.into_iter().find(|source| self.0.get(source).is_some_and(|file| file.defined.contains(first)))
        };
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "self" => self.resolve(module, rest),
            "super" => self.resolve(&module[..module.len() - 1], rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            _ => match imports().find(|(name, imported)| name == first && imported[0] != *first) {
                Some((_, imported)) => self.resolve(module, &[imported, rest].concat()),
                None if first == "std" || is_a_dependency(first) => Target::Foreign(path.into()),
                None => Target::Own(in_a_glob().unwrap_or_else(|| module.into())),
            },
        }
    }

    fn faults(&self) -> BTreeSet<String> {
        let (mut faults, mut edges) = (BTreeSet::new(), BTreeMap::<&Words, BTreeSet<Words>>::new());
        let layer = |module: &Words| LAYERS.iter().position(|name| *name == module[0]);
        for (module, file) in &self.0 {
            let (name, is_pure) = (module.join("/"), PURE.contains(&&*module[0]));
            for path in &file.paths {
                let fault = match self.resolve(module, path) {
                    Target::Own(target) if target.is_empty() => continue,
                    Target::Own(target) => {
                        let goes_up = layer(&target) > layer(module);
                        edges.entry(module).or_default().extend((target != *module).then_some(target));
                        goes_up.then_some("which is above it")
                    }
                    Target::Foreign(target) => (is_pure && !is_pure_item(&target)).then_some("and must stay pure"),
                };
                faults.extend(fault.map(|why| format!("{name} uses {}, {why}", path.join("::"))));
            }
            let mut code = file.text.lines().filter(|line| !line.trim().starts_with("//")).map(str::to_lowercase);
            let is_of_the_agent = layer(module).is_some();
            if is_of_the_agent
                && !MAY_NAME_A_SCHEDULER.contains(&&*module[0])
                && code.any(|line| line.contains("condor"))
            {
                faults.insert(format!("{name} names HTCondor, which belongs under scheduler/htcondor"));
            }
            if SCHEDULER_NEUTRAL.contains(&&*module[0]) {
                let text = file.text.to_lowercase();
                let found = WORDS_OF_SCHEDULERS.iter().filter(|word| text.contains(*word));
                faults.extend(found.map(|word| format!("{name} has the word {word:?}, and must suit every scheduler")));
            }
            if module[0] == "core" && file.text.contains("&mut State") && !["core/step", "core/tick"].contains(&&*name)
            {
                faults.insert(format!("{name} takes the whole state to change it; pass it the parts that it needs"));
            }
            if module[0] == "core" && name != "core/limits/watch_mode" && file.text.contains(" Mode::") {
                faults.insert(format!("{name} tells the modes apart, which only core/limits/watch_mode may"));
            }
        }
        // What is left when every file that imports nothing has gone, again and again, leads into a circle.
        while let Some(&leaf) = edges
            .iter()
            .find(|(_, targets)| targets.iter().all(|target| !edges.contains_key(target)))
            .map(|(leaf, _)| leaf)
        {
            edges.remove(leaf);
        }
        let next = |module: &&Words| edges.keys().copied().find(|target| edges[*module].contains(*target));
        let walk: Vec<_> =
            std::iter::successors(edges.keys().next().copied(), next).skip(edges.len()).take(edges.len()).collect();
        let circle: BTreeSet<_> = walk.iter().map(|module| module.join("/")).collect();
        faults.extend((!circle.is_empty()).then(|| format!("these import each other in a circle: {circle:?}")));
        faults
    }
}

fn is_a_dependency(name: &str) -> bool {
    let lines = include_str!("../../agent/Cargo.toml").lines().skip_while(|line| *line != "[dependencies]");
    lines.filter_map(|line| line.split([' ', '.']).next()).any(|key| key.replace('-', "_") == name)
}

fn is_pure_item(path: &[String]) -> bool {
    match path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["std", "sync", "Arc", ..] | ["std", "net", "IpAddr" | "SocketAddr", ..] => true,
        ["std", module, ..] => PURE_STD.contains(&module),
        [name, ..] => PURE_CRATES.contains(&name),
        [] => true,
    }
}

/// Reads the modules that `root` declares outside its tests.
fn read_crate(root: &Path) -> Crate {
    let (text, mut modules) = (fs::read_to_string(root).expect("the crate has a root"), Crate(BTreeMap::new()));
    for name in text.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
    {
        if !text.contains(&format!("#[cfg(test)]\nmod {name};")) {
            modules.read(&root.with_file_name(name), vec![name.into()]);
        }
    }
    modules
}

fn main() -> ExitCode {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let agent = read_crate(&workspace.join("agent/src/lib.rs"));
    for module in agent.0.keys() {
        assert!(LAYERS.contains(&&*module[0]), "{} has no place among the layers", module[0]);
    }
    let mut faults = agent.faults();
    faults.extend(
        ["ebpf/src/lib.rs", "ebpf/src/probes/main.rs"]
            .iter()
            .flat_map(|root| read_crate(&workspace.join(root)).faults()),
    );
    faults.iter().for_each(|fault| eprintln!("error: {fault}"));
    if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
