//! A Hub on the loopback interface, with the faults of the real one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::support::*;

pub const TOKEN: &str = "made-up-token";
const MODEL: &str = "/owner/model/resolve/";

/// Serves `folder/<revision>/` as the model `owner/model`, to requests that have the token. Weights come
/// from a second server, as they do from the Hub's content network.
///
/// Files in `folder` change what it does. `commit` is part of every commit's name, `down` has a status
/// for every answer or `silence`, and `fault` says what goes wrong with the weights.
pub struct Hub {
    pub address: String,
    /// The file of each `GET` that was answered, with the range if it had one.
    pub downloads: Arc<Mutex<Vec<String>>>,
}

pub fn hash(what: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    format!("{:040x}", hasher.finish())
}

impl Hub {
    pub fn start(folder: PathBuf) -> Self {
        let downloads = Arc::<Mutex<_>>::default();
        let serve = |content: Option<String>| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = format!("http://{}", listener.local_addr().unwrap());
            let server =
                Arc::new(Server { folder: folder.clone(), content, downloads: downloads.clone() });
            std::thread::spawn(move || {
                for (stream, server) in listener.incoming().flatten().zip(std::iter::repeat(server))
                {
                    std::thread::spawn(move || server.answer(&stream));
                }
            });
            address
        };
        Self { address: serve(Some(serve(None))), downloads }
    }

    pub fn load(&self, home: &Path, flags: &[&str]) -> Command {
        let mut command = program("load-hub");
        command
            .env_clear()
            .env("HF_ENDPOINT", &self.address)
            .env("HF_HOME", home)
            .env("HF_TOKEN", TOKEN);
        command.args(["--model", "owner/model", "--nproc", "3"]).args(flags);
        command
    }
}

struct Server {
    folder: PathBuf,
    /// The address of the server of the weights, unless this is that one.
    content: Option<String>,
    downloads: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn answer(&self, mut stream: &TcpStream) -> std::io::Result<()> {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        let request = Vec::from_iter(lines.by_ref().take_while(|line| !line.is_empty()));
        let [method, path, _] = request[0].split(' ').collect::<Vec<_>>()[..] else {
            panic!("{request:?}")
        };
        let header = |name: &str| {
            request.iter().find_map(|line| line.to_lowercase().strip_prefix(name).map(String::from))
        };
        let setting =
            |name: &str| std::fs::read_to_string(self.folder.join(name)).unwrap_or_default();
        let commit_of = |branch: &str| hash(format!("{branch}{}", setting("commit")));
        let file = path.strip_prefix(MODEL).unwrap_or("unknown/");
        let (revision, name) = file.split_once('/').unwrap();
        let branch = ["main", "v2"]
            .into_iter()
            .find(|branch| commit_of(branch) == revision)
            .unwrap_or(revision);
        let body = std::fs::read(self.folder.join(branch).join(name));
        let (etag, has_token) = (
            format!("\"{}\"", hash(body.as_ref().ok())),
            request.iter().any(|line| line.ends_with(TOKEN)),
        );
        let mut head = |status: &str, more: String, len: usize| {
            let commit = commit_of(branch);
            write!(
                stream,
                "HTTP/1.1 {status}\r\nX-Repo-Commit: {commit}\r\nContent-Length: {len}\r\n{more}Connection: close\r\n\r\n"
            )
        };
        let body = match (body, &*setting("down"), &self.content) {
            // The client's going ends the wait.
            (_, "silence", _) => return lines.try_for_each(|_| Ok(())),
            (_, status, _) if !status.is_empty() => return head(status, String::new(), 0),
            // The token must reach the Hub, and nobody else.
            (_, _, content) if has_token != content.is_some() => {
                return head("401 Unauthorized", String::new(), 0);
            }
            (Err(_), ..) => return head("404 Not Found", String::new(), 0),
            _ if header("if-none-match: ") == Some(etag.clone()) => {
                return head("304 Not Modified", String::new(), 0);
            }
            (Ok(body), _, Some(content)) if name.ends_with(".safetensors") => {
                let link = format!(
                    "Location: {content}{path}\r\nX-Linked-Etag: {etag}\r\nX-Linked-Size: {}\r\n",
                    body.len()
                );
                return head("302 Found", link, 0);
            }
            (Ok(body), ..) => body,
        };
        let fault = if self.content.is_none() { setting("fault") } else { String::new() };
        let range = header("range: bytes=").filter(|_| fault != "no ranges");
        let from: usize =
            range.as_ref().map_or(0, |range| range.split('-').next().unwrap().parse().unwrap());
        let (status, body) = match &*fault {
            "error page" => ("502 Bad Gateway", &b"<html>"[..]),
            "login page" => ("200 OK", &b"<html>"[..]),
            _ => (if from > 0 { "206 Partial Content" } else { "200 OK" }, &body[from..]),
        };
        let whole = from + body.len();
        head(
            status,
            format!("ETag: {etag}\r\nContent-Range: bytes {from}-{}/{whole}\r\n", whole - 1),
            body.len(),
        )?;
        if method == "GET" {
            let mut downloads = self.downloads.lock().unwrap();
            let is_first = !downloads.iter().any(|earlier| earlier == file);
            downloads.push(range.map_or(file.into(), |range| format!("{file} {range}")));
            drop(downloads);
            let len = match &*fault {
                "cut" | "stall" => body.len().min(whole.div_ceil(8)),
                "no ranges" if is_first => whole / 2,
                "nothing" => 0,
                _ => body.len(),
            };
            stream.write_all(&body[..len])?;
            lines.take(usize::from(fault == "stall")).for_each(drop);
        }
        Ok(())
    }
}
