use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor};
use candle_fsdp::{
    FullyShard, Mesh, ShardConfig, Sharded, ShardedVarBuilder, Sharder, Unit, World,
};
pub use candle_fsdp_tests::noise;
use candle_nn::VarBuilder;
use serde_json::{Value, json};

pub fn values(tensor: &Tensor) -> Vec<f64> {
    let tensor = tensor.to_device(&Device::Cpu).unwrap();
    tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

pub fn distance(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.dims(), b.dims());
    values(a).iter().zip(values(b)).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

/// In L2, relative to `want` or, if that is nearly zero, to 0.01.
#[track_caller]
pub fn assert_close(got: &Tensor, want: &Tensor, limit: f64, what: &str) {
    let error = distance(got, want) / distance(want, &want.zeros_like().unwrap()).max(1e-2);
    assert!(error <= limit, "{what}: off by {error:e}, limit {limit:e}");
}

#[track_caller]
pub fn assert_says(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "expected {part:?} in: {message}");
    }
}

#[track_caller]
pub fn assert_fails<T, E: std::fmt::Display>(result: Result<T, E>, parts: &[&str]) {
    match result {
        Ok(_) => panic!("expected an error that says {parts:?}"),
        Err(error) => assert_says(&format!("{error:#}"), parts),
    }
}

/// Runs `body` on ranks that are threads, on a mesh of `shard_size`.
pub fn on_mesh<T: Send>(
    ranks: usize,
    shard_size: usize,
    body: impl Fn(&Mesh) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    World::threads(ranks, |world| body(&Mesh::hybrid(world, shard_size)?))
}

/// [`on_mesh`], with a GPU for each rank. `.ci/cuda` runs the tests that have `gpu` in their names.
#[cfg(feature = "cuda")]
pub fn on_gpus<T: Send>(
    ranks: usize,
    shard_size: usize,
    body: impl Fn(&Mesh) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let hardware = candle_fsdp::Hardware::Cuda;
    World::threads_on(hardware, ranks, |world| body(&Mesh::hybrid(world, shard_size)?))
}

pub fn seeded<M: FullyShard>(
    mesh: &Mesh,
    config: ShardConfig,
    construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
) -> Result<Sharded<M>> {
    Ok(ShardedVarBuilder::from_seed(7, mesh, config).build(construct)?)
}

/// The whole gradient of a weight, from its shards'.
pub fn whole_gradient<M>(
    model: &Sharded<M>,
    gradients: &GradStore,
    name: &str,
) -> Result<Option<Tensor>> {
    let (shard, like) =
        (model.var_map().data().lock().unwrap().get(name).cloned(), model.full_tensor(name)?);
    let Some(gradient) = shard.and_then(|shard| gradients.get(&shard).cloned()) else {
        return Ok(None);
    };
    let padded = model.mesh().shard_group().all_gather(&gradient)?;
    Ok(Some(padded.narrow(0, 0, like.elem_count())?.reshape(like.shape())?))
}

/// A row of units, all sharded, that are called in turn.
pub struct Chain<M>(pub Vec<Unit<M>>);

impl<M> Chain<M> {
    pub fn new(
        len: usize,
        vb: VarBuilder,
        link: impl Fn(VarBuilder) -> candle_core::Result<M>,
    ) -> candle_core::Result<Self> {
        (0..len).map(|at| Unit::new(vb.pp(at), &link)).collect::<Result<_, _>>().map(Self)
    }
}

/// Stock linear layers from 4 to 4.
pub fn linears(len: usize) -> impl Fn(VarBuilder) -> candle_core::Result<Chain<candle_nn::Linear>> {
    move |vb| Chain::new(len, vb, |vb| candle_nn::linear(4, 4, vb))
}

impl<M> FullyShard for Chain<M> {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        self.0.iter().try_for_each(|unit| sharder.shard(unit))
    }
}

impl<M: Module + Send + Sync + 'static> Module for Chain<M> {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.0.iter().try_fold(x.clone(), |x, unit| x.apply(unit))
    }
}

/// A model with no units but its root.
pub struct Whole<M>(pub M);

impl<M> FullyShard for Whole<M> {
    fn fully_shard(&self, _: &mut Sharder) -> candle_core::Result<()> {
        Ok(())
    }
}

/// One of the workspace's programs, built in the profile of the tests. If those were built with a
/// `--config` file, `TEST_CARGO_CONFIG` must name it.
pub fn program(name: &str) -> Command {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let folder = FOLDER.get_or_init(|| {
        // Cargo builds only a package's own programs for its tests.
        let folder = Path::new(env!("CARGO_BIN_EXE_test-rank")).parent().unwrap();
        let profile =
            folder.file_name().filter(|name| *name != "debug").unwrap_or(OsStr::new("dev"));
        let mut build = Command::new(env!("CARGO"));
        build
            .args(["build", "--workspace", "--bins", "--profile"])
            .arg(profile)
            .args(cfg!(feature = "mpi").then_some("--features=mpi"))
            .args(cfg!(feature = "cuda").then_some("--features=cuda"))
            .args(
                std::env::var_os("TEST_CARGO_CONFIG")
                    .iter()
                    .flat_map(|file| ["--config".as_ref(), &**file]),
            )
            .arg("--target-dir")
            .arg(folder.parent().unwrap());
        // Some build scripts run again if they see the variables that cargo sets for a test.
        for (name, _) in std::env::vars().filter(|(name, _)| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            build.env_remove(name);
        }
        succeeds(&mut build);
        folder.into()
    });
    let mut command = Command::new(folder.join(name));
    command.env("RUST_BACKTRACE", "0").env("HF_HUB_OFFLINE", "1");
    command
}

fn printed(output: &Output) -> String {
    format!(
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    )
}

/// Returns what it printed.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed: {}", printed(&output));
    printed(&output)
}

/// Returns what it printed.
#[track_caller]
pub fn fails(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{command:?} ended with {}: {}",
        output.status,
        printed(&output)
    );
    printed(&output)
}

/// The `words` of a command line with only their last `--data`, which would otherwise add to the others.
pub fn with_last_data<'a>(words: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut words = Vec::from_iter(words);
    while let [first, _, ..] =
        Vec::from_iter((0..words.len()).filter(|at| words[*at] == "--data"))[..]
    {
        words.drain(first..first + 2);
    }
    words
}

/// A new folder, in which programs are run.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With a copy of a fixture's model as `model`, and of any data that it has as `rows.safetensors` or `clips`.
    pub fn with(case: &str) -> Self {
        let (folder, case) = (Self::empty(), fixture(case));
        for part in ["model", "clips"].into_iter().filter(|part| case.join(part).exists()) {
            copy_folder(&case.join(part), &folder.path(part));
        }
        std::fs::read(case.join("rows.safetensors"))
            .into_iter()
            .for_each(|rows| folder.write("rows.safetensors", rows));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn change_json(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut json = read_json(&self.path(name));
        change(&mut json);
        self.write(name, json.to_string());
    }

    pub fn change_tensors(&self, name: &str, change: impl FnOnce(&mut HashMap<String, Tensor>)) {
        let mut tensors = candle_core::safetensors::load(self.path(name), &Device::Cpu).unwrap();
        change(&mut tensors);
        candle_core::safetensors::save(&tensors, self.path(name)).unwrap();
    }

    pub fn run(&self, name: &str, flags: &str) -> Command {
        let mut command = program(name);
        command.current_dir(self.0.path()).args(flags.split_whitespace());
        command
    }

    /// It has the folder's own model and data, unless `flags` names others.
    pub fn finetune(&self, flags: &str) -> Command {
        let own = ["clips", "rows.safetensors"].into_iter().find(|data| self.path(data).exists());
        let data = own.filter(|_| !flags.contains("--data")).map(|data| format!("--data {data}"));
        self.run("finetune", &format!("--model model {} {flags}", data.unwrap_or_default()))
    }

    /// The loss of each step on the samples in order, with nothing learned.
    #[track_caller]
    pub fn losses(&self, flags: &str) -> Vec<f64> {
        self.write("metrics", "");
        succeeds(&mut self.finetune(&format!("--metrics metrics --lr 0 --no-shuffle {flags}")));
        read_lines(&self.path("metrics"))
            .iter()
            .map(|line| line["loss"].as_f64().unwrap())
            .collect()
    }
}

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(path)
}

/// What a fixture's model is trained on.
pub fn data_of(case: &Path) -> PathBuf {
    [case.join("clips"), case.join("rows.safetensors")]
        .into_iter()
        .find(|path| path.exists())
        .unwrap()
}

pub fn copy_folder(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        std::fs::write(to.join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn read_lines(path: &Path) -> Vec<Value> {
    std::fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

pub fn read_weights(folder: &Path) -> HashMap<String, Tensor> {
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let weights =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    weights.flat_map(|path| candle_core::safetensors::load(path, &Device::Cpu).unwrap()).collect()
}

/// A copy of the untied Llama fixture, with a tokenizer that has a token for each lower-case letter.
pub fn llama_with_tokenizer(folder: &Path) {
    copy_folder(&fixture("llama-indexed/model"), folder);
    let symbols = ["?", "<", ">", " ", "\n", "."]
        .map(String::from)
        .into_iter()
        .chain(('a'..='z').map(String::from));
    let vocabulary: serde_json::Map<_, _> =
        symbols.enumerate().map(|(id, symbol)| (symbol, id.into())).collect();
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "?"});
    std::fs::write(
        folder.join("tokenizer.json"),
        json!({"model": model, "decoder": {"type": "Fuse"}}).to_string(),
    )
    .unwrap();
}
