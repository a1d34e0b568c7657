//! The secret by which the ranks of a job know each other. It never crosses the network.

use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::comm::env::{RankEnv, TOKEN};

/// The file of the secret, under the user's home.
const FILE: &str = ".candle-fsdp/token";

/// Random bytes, for which the other side must give a [`Proof`].
pub(super) type Challenge = [u8; 16];
pub(super) type Proof = [u8; 32];

/// The user's secret, bound to one job and one version of this library.
pub(super) struct Secret(Hmac<Sha256>);

impl Secret {
    pub fn of(rank_env: &RankEnv) -> io::Result<Self> {
        let token = rank_env.token.clone().map_or_else(token_at_home, Ok)?;
        let keyed = Hmac::new_from_slice(token.trim().as_bytes()).map_err(io::Error::other)?;
        let job = format!("{}/{}\0", env!("CARGO_PKG_VERSION"), rank_env.job);
        Ok(Self(keyed.chain_update(job)))
    }

    pub fn prove(&self, claim: &[u8]) -> Proof {
        self.0.clone().chain_update(claim).finalize().into_bytes().into()
    }

    pub fn accepts(&self, claim: &[u8], proof: &[u8]) -> bool {
        self.0.clone().chain_update(claim).verify_slice(proof).is_ok()
    }
}

/// Why a caller's proof may be wrong.
pub(super) fn mismatch() -> String {
    format!(
        "that port belongs to another job or another version of candle-fsdp, or the hosts have different \
         secrets: give each the same ~/{FILE}, or the same {TOKEN}"
    )
}

pub(crate) fn new_token() -> String {
    format!("{:032x}", rand::random::<u128>())
}

fn token_at_home() -> io::Result<String> {
    let home = dirs::home_dir().ok_or(io::Error::other("there is no home folder"));
    home.and_then(|home| token_in(&home.join(FILE))).map_err(|cause| {
        io::Error::other(format!(
            "~/{FILE}, the secret of its ranks, cannot be used: {cause}; or set {TOKEN}"
        ))
    })
}

/// Reads the secret, and makes it first if there is none. The file gets its name only when it is complete,
/// and only once, so ranks that race read the same secret.
pub(super) fn token_in(path: &Path) -> io::Result<String> {
    if let Some(folder) = path.parent().filter(|_| !path.exists()) {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(new, "{}", new_token())?;
        new.as_file().sync_all()?;
        if let Err(failure) = new.persist_noclobber(path)
            && failure.error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(failure.error);
        }
    }
    let (mut file, mut token) = (std::fs::File::open(path)?, String::new());
    if file.metadata()?.mode() & 0o077 != 0 {
        return Err(io::Error::other("other users can reach it, so it needs mode 600"));
    }
    file.read_to_string(&mut token)?;
    if token.trim().is_empty() { Err(io::Error::other("it is empty")) } else { Ok(token) }
}
