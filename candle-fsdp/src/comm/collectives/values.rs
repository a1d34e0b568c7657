//! The collectives on what is not a tensor: integers, bytes, serialised values and errors.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::group::Group;
use crate::comm::backend::Route;
use crate::comm::profile::Collective;
use crate::error::{Error, Result};

impl Group {
    /// Returns when every member has called it.
    pub fn barrier(&self) -> Result<()> {
        self.start(|link, members| link.all_gather_bytes(members, "a barrier".into(), &[]))
            .wait()
            .map(drop)
    }

    /// Every member's `integers`, by member. Members that differ in `what` get an error that quotes both.
    pub(crate) fn all_gather_integers<T: bytemuck::Pod>(
        &self,
        what: String,
        integers: &[T],
    ) -> Result<Vec<Vec<T>>> {
        let own: Vec<u8> = bytemuck::cast_slice(integers).into();
        let len = own.len();
        let all =
            self.start(move |link, members| link.all_gather_bytes(members, what, &own)).wait()?;
        let of_member = |member: usize| bytemuck::pod_collect_to_vec(&all[member * len..][..len]);
        Ok((0..self.size()).map(of_member).collect())
    }

    /// Every member's value, by member. Their sizes may differ.
    pub(crate) fn all_gather_values<T>(&self, what: &str, own: &T) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let not_json = |cause| Error::Invalid(format!("{what} cannot be sent as JSON: {cause}"));
        let mut json = serde_json::to_vec(own).map_err(not_json)?;
        let lengths = self.all_gather_integers(format!("the size of {what}"), &[json.len()])?;
        json.resize(lengths.into_iter().flatten().max().unwrap_or(0), b' ');
        let all = self.all_gather_integers(what.into(), &json)?;
        all.iter().map(|json| serde_json::from_slice(json).map_err(not_json)).collect()
    }

    /// Runs `make` on member 0 alone, for however long it takes, and gives every member its value or
    /// its error. This is how ranks without the files learn what is in them.
    pub fn share<T, E>(&self, make: impl FnOnce() -> std::result::Result<T, E>) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        E: std::fmt::Display + 'static,
    {
        let outcome =
            self.share_from(0, "a shared value", true, || make().map_err(Error::of_any))?;
        outcome.map_err(|error| if self.rank() == 0 { error } else { self.said_by(0, error) })
    }

    /// Whether `own` is true on any member. Unlike [`share`](Self::share) it is under the timeout, so it suits
    /// a decision at every step.
    pub fn any(&self, own: bool) -> Result<bool> {
        let all = self.all_gather_integers("a yes or no".into(), &[u8::from(own)])?;
        Ok(all.iter().any(|theirs| theirs[0] != 0))
    }

    /// The error of the first member that has one, on every member.
    pub(crate) fn first_failure(&self, what: &str, own: Option<Error>) -> Result<Option<Error>> {
        let failed =
            self.all_gather_integers(format!("the end of {what}"), &[u8::from(own.is_some())])?;
        let Some(first) = failed.iter().position(|failed| failed[0] != 0) else { return Ok(None) };
        let error = self.share_from(first, "the cause of a failure", false, || own)?;
        let is_of_all = failed.iter().all(|failed| failed[0] != 0);
        Ok(error.map(|error| if is_of_all { error } else { self.said_by(first, error) }))
    }

    fn said_by(&self, member: usize, error: Error) -> Error {
        error.reworded(|text| format!("{text} (says rank {})", self.members().ranks[member]))
    }

    pub(super) fn share_from<T>(
        &self,
        root: usize,
        what: &str,
        untimed: bool,
        make: impl FnOnce() -> T,
    ) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let not_json = |cause| Error::Invalid(format!("{what} cannot be sent as JSON: {cause}"));
        let json = if self.rank() == root {
            serde_json::to_vec(&make()).map_err(not_json)?
        } else {
            Vec::new()
        };
        serde_json::from_slice(&self.broadcast_unsized(what, root, untimed, json)?)
            .map_err(not_json)
    }

    /// The `bytes` of member `root`, whose length the others do not know.
    pub(crate) fn broadcast_unsized(
        &self,
        what: &str,
        root: usize,
        untimed: bool,
        bytes: Vec<u8>,
    ) -> Result<Vec<u8>> {
        // Only the root has work that may take long, so the root itself still waits under the timeout.
        let route = Route {
            per_receiver: false,
            root: Some(root),
            untimed: untimed && self.rank() != root,
        };
        let description = format!("{what} from member {root}");
        let len = self.move_from_root(
            description.clone(),
            route,
            size_of::<usize>(),
            bytes.len().to_ne_bytes().into(),
        )?;
        self.move_from_root(description, route, bytemuck::pod_read_unaligned(&len), bytes)
    }

    /// `len` bytes from member 0: the same for all or, if `per_receiver`, a part of `input` each.
    pub(crate) fn receive_from_first(
        &self,
        what: String,
        per_receiver: bool,
        len: usize,
        input: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.move_from_root(what, Route { per_receiver, root: Some(0), untimed: false }, len, input)
    }

    pub(super) fn move_from_root(
        &self,
        description: String,
        route: Route,
        len: usize,
        input: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.move_counted(Collective::Broadcast, description, route, len, input)
    }

    pub(super) fn move_counted(
        &self,
        kind: Collective,
        description: String,
        route: Route,
        len: usize,
        input: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.start(move |link, members| {
            link.counted(members, kind, |link| {
                link.move_bytes(members, description, route, len, &input)
            })
        })
        .wait()
    }
}
