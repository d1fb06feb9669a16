//! Reads the config's files, and merges them into the config of one host.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use toml::{
    Spanned, Table, Value,
    de::{DeTable, DeValue, ValueDeserializer},
};

use super::{
    Config, DEFAULT_PATH,
    glob::{Glob, names_host},
    overrides,
};

const MAX_BYTES: u64 = 1 << 20;
/// The entries that hold only on some hosts, and the key that says on which.
const HOSTS: &str = "hosts";
const NAMES: &str = "names";

/// One file.
struct Source {
    /// What goes before the line number in an error.
    prefix: String,
    text: String,
}

impl Config {
    /// Reads the named file, or else the default one if it exists, and then the files of its `config.d`.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        Self::load_for_host(path, &rustix::system::uname().nodename().to_string_lossy())
    }

    pub fn load_for_host(path: Option<&Path>, host: &str) -> Result<Self> {
        let main = path.unwrap_or(DEFAULT_PATH.as_ref());
        let is_left_out = path.is_none() && main.try_exists().is_ok_and(|exists| !exists);
        let paths = (!is_left_out).then(|| main.to_owned()).into_iter().chain(further_files(main)?);
        let mut config = combine(&paths.map(|path| Source::read(&path)).collect::<Result<Vec<_>>>()?, host)?;
        config.slots.retain(|slot| slot.is_on_host(host));
        Ok(config)
    }

    /// An error starts with the line number, and names the key.
    #[cfg(test)]
    pub fn parse(text: &str) -> Result<Self> {
        combine(&[Source { prefix: String::new(), text: text.into() }], "")
    }
}

/// Reads a config file, or a file that one names. One of over 1 MiB is refused.
pub fn read_small_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{} is larger than 1 MiB", path.display());
    Ok(bytes)
}

/// The files in the `config.d` beside a `config.toml`, in the order of their names.
fn further_files(main: &Path) -> Result<Vec<PathBuf>> {
    let folder = main.with_file_name("config.d");
    let cannot_read = || format!("cannot read {}", folder.display());
    let owner = match fs::symlink_metadata(&folder) {
        _ if !main.ends_with("config.toml") => return Ok(Vec::new()),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        status => status.with_context(cannot_read)?.uid(),
    };
    // In a folder such as /tmp, anyone can have made it.
    ensure!(
        owner == 0 || fs::metadata(main).is_ok_and(|status| status.uid() == owner),
        "{} belongs neither to root nor to the owner of {}",
        folder.display(),
        main.display()
    );
    let names = fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = names.with_context(cannot_read)?;
    // Editors and deployment tools leave hidden files of any name.
    names.retain(|name| name.as_encoded_bytes().ends_with(b".toml") && !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    Ok(names.into_iter().map(|name| folder.join(name)).collect())
}

fn combine(sources: &[Source], host: &str) -> Result<Config> {
    let mut merged = Table::new();
    for source in sources {
        source.tables_for(host)?.into_iter().for_each(|table| merge_file(&mut merged, table));
    }
    let mut config: Config = merged.clone().try_into()?;
    overrides::fill_in(&mut config.overrides, merged)?;
    let Some((key, problem)) = config.conflict() else { return Ok(config) };
    let place = [key, HOSTS].iter().find_map(|key| sources.iter().rev().find_map(|source| source.place_of_key(key)));
    bail!("{}: {key}: {problem}", place.unwrap_or_default())
}

/// Entries such as `[[overrides]]` add up. A later file's come first, since a job gets the first that matches.
fn merge_file(merged: &mut Table, mut file: Table) {
    for (key, value) in &mut file {
        if let (Value::Array(entries), Some(Value::Array(earlier))) = (value, merged.get(key))
            && !entries.is_empty()
        {
            entries.extend(earlier.iter().cloned());
        }
    }
    overrides::merge(merged, file);
}

impl Source {
    fn read(path: &Path) -> Result<Self> {
        let text =
            io::read_to_string(&*read_small_file(path)?).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { prefix: format!("{}:", path.display()), text })
    }

    /// The file's own keys, and then its entries of `[[hosts]]` that name the host. Those of other hosts are checked too.
    fn tables_for(&self, host: &str) -> Result<Vec<Table>> {
        let document = DeTable::parse(&self.text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.line_at(start) - 1).unwrap_or_default().trim();
            anyhow!("{}: {}, in {line:.80?}", self.place(start), error.message())
        })?;
        let (span, mut keys) = (document.span(), document.into_inner());
        let hosts = keys.remove(HOSTS);
        let mut tables = vec![self.checked(Spanned::new(span, DeValue::Table(keys)), "")?];
        let Some(hosts) = hosts else { return Ok(tables) };
        let misshapen = |start| anyhow!("{}: hosts: each entry of [[hosts]] needs names = [...]", self.place(start));
        for entry in hosts.get_ref().as_array().ok_or_else(|| misshapen(hosts.span().start))? {
            let mut keys = entry.get_ref().as_table().cloned().unwrap_or_default();
            let names = keys.remove(NAMES).ok_or_else(|| misshapen(entry.span().start))?;
            let names: Vec<Glob> = self.value(names, "hosts.names")?;
            let table = self.checked(Spanned::new(entry.span(), DeValue::Table(keys)), "hosts.")?;
            tables.extend(names_host(&names, host).then_some(table));
        }
        Ok(tables)
    }

    /// The table, if it is a valid config by itself.
    fn checked(&self, table: Spanned<DeValue>, above: &str) -> Result<Table> {
        self.value::<Config>(table.clone(), above)?;
        self.value(table, above)
    }

    fn value<T: DeserializeOwned>(&self, value: Spanned<DeValue>, above: &str) -> Result<T> {
        serde_path_to_error::deserialize(ValueDeserializer::from(value)).map_err(|error| {
            let start = error.inner().span().map_or(0, |span| span.start);
            let key = format!("{above}{}", error.path());
            anyhow!("{}: {}: {}", self.place(start), key.trim_end_matches('.'), error.inner().message())
        })
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn place(&self, offset: usize) -> String {
        format!("{}{}", self.prefix, self.line_at(offset))
    }

    fn place_of_key(&self, key: &str) -> Option<String> {
        Some(self.place(DeTable::parse(&self.text).ok()?.get_ref().get(key)?.span().start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Action, Identity, Mode};

    /// The first file is `config.toml`, and the others are in `config.d`.
    fn load(main: &str, further: &[(&str, &str)], host: &str) -> Result<Config> {
        let top = tempfile::tempdir().unwrap();
        fs::create_dir(top.path().join("config.d")).unwrap();
        fs::write(top.path().join("config.toml"), main).unwrap();
        further.iter().for_each(|(name, text)| fs::write(top.path().join("config.d").join(name), text).unwrap());
        Config::load_for_host(Some(&top.path().join("config.toml")), host)
    }

    fn job_of(owner: &str) -> Identity {
        Identity { owner: Some(owner.into()), ..Identity::default() }
    }

    #[test]
    fn later_files_change_only_their_own_keys_and_leftovers_are_not_read() {
        let further = [
            ("20-b.toml", "\u{feff}rules.hung.action = 'hold'\r\nmounts.watch = ['/b']\r\n"),
            ("10-a.toml", "rules.hung.action = 'off'\nmode = 'enforce'"),
            ("30-c.toml.rpmnew", "not a config"),
            (".40-d.toml", "not a config"),
        ];
        let merged = load("rules.hung.after = '1h'\nmounts.watch = ['/a']", &further, "node").unwrap();
        let whole = "mode = 'enforce'\nrules.hung = { after = '1h', action = 'hold' }\nmounts.watch = ['/b']";
        assert_eq!(merged, Config::parse(whole).unwrap());
    }

    #[test]
    fn entries_add_up_with_the_latest_first_and_take_the_sites_keys_from_every_file() {
        let main = "[[overrides]]\nowners = ['a*']\ntasks.max = 10";
        let later = ("1.toml", "rules.hung.action = 'hold'\n[[overrides]]\nowners = ['ada']\ntasks.max = 20");
        let config = load(main, &[later], "node").unwrap();
        let [ada, al] = ["ada", "al"].map(|owner| config.for_job(&job_of(owner)));
        assert_eq!((ada.tasks.max.get(), al.tasks.max.get(), al.rules.hung.action), (20, 10, Action::Hold));
        assert_eq!(load(main, &[later, ("2.toml", "overrides = []")], "node").unwrap().overrides, []);
    }

    #[test]
    fn one_config_enforces_on_some_hosts_or_for_some_owners_until_a_later_file_ends_that() {
        let main = "[[hosts]]\nnames = ['node0?']\nmode = 'enforce'\n\
                    [[hosts]]\nnames = ['node1?']\n[[hosts.overrides]]\nowners = ['ada']\nmode = 'enforce'";
        let enforced = |host, further| {
            let config = load(main, further, host).unwrap();
            ["ada", "bob"].map(|owner| config.mode_for(&job_of(owner)) == Mode::Enforce)
        };
        let hosts = ["node01.example.org", "node11", "node21"];
        assert_eq!(hosts.map(|host| enforced(host, &[])), [[true, true], [true, false], [false, false]]);
        assert_eq!(hosts.map(|host| enforced(host, &[("z.toml", "mode = 'watch'\noverrides = []")])), [[false; 2]; 3]);
    }

    #[test]
    fn an_error_names_its_file_and_line_even_in_another_hosts_entry() {
        let volume = "[[volumes]]\nname = 'a'\npath = '/a'";
        for (text, end) in [
            ("\ntasks.max = 0", "2: tasks.max: invalid value"),
            ("[[hosts]]\nnames = ['other']\nmode = 'on'", "3: hosts.mode: unknown variant"),
            ("[[hosts]]\nnames = 'other'", "2: hosts.names: invalid type"),
            ("\n[[hosts]]\nmode = 'watch'", "2: hosts: each entry"),
            ("[hosts]\nnames = []", "1: hosts: each entry"),
            (volume, "1: volumes: two limits"),
        ] {
            let error = load(volume, &[("site.toml", text)], "node").unwrap_err().to_string();
            assert!(error.contains(&format!("config.d/site.toml:{end}")), "{error}");
        }
    }
}
