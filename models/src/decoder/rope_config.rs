//! The rotary frequencies that a config asks for: plain, linear, Llama 3's, YaRN and long rope.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::keys::{Keys, parse};
use super::layer_types::{FULL, SLIDING};
use crate::limits::not_implemented;

#[derive(Clone, Debug)]
pub(super) struct RopeConfig {
    /// The angle by which each pair of channels turns from one position to the next, in radians.
    pub frequencies: Vec<f32>,
    /// Other frequencies, for samples of more than this many tokens.
    pub long: Option<(usize, Vec<f32>)>,
    /// Multiplies the cosines and the sines.
    pub attention_factor: f64,
}

/// The settings of one rope, in any version's spelling.
struct Section<'a> {
    own: Map<String, Value>,
    keys: &'a Keys,
    theta: f64,
    max_positions: f64,
}

impl RopeConfig {
    /// The rope of the full layers, and then that of the sliding ones if they have their own.
    ///
    /// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 puts both in `rope_parameters`.
    pub fn all(keys: &Keys, head_dim: usize, max_positions: usize) -> Result<Vec<Self>, String> {
        if !keys.reads("rope_theta") {
            return Ok(Vec::new());
        }
        let (scaling, parameters) =
            (object(&keys.given, "rope_scaling")?, object(&keys.given, "rope_parameters")?);
        let sections = if keys.reads("rope_local_base_freq") {
            if let Some(key) =
                parameters.keys().find(|key| ![FULL, SLIDING].contains(&key.as_str()))
            {
                return Err(format!("`rope_parameters` has `{key}`, but must be by layer type"));
            }
            let mut full = object(&parameters, FULL)?;
            full.extend(scaling);
            vec![(full, "rope_theta"), (object(&parameters, SLIDING)?, "rope_local_base_freq")]
        } else {
            vec![(if scaling.is_empty() { parameters } else { scaling }, "rope_theta")]
        };
        let rope = |(own, theta_key): (Map<_, _>, _)| {
            if let Some(key) = [FULL, SLIDING].into_iter().find(|key| own.contains_key(*key)) {
                return Err(format!("`rope_parameters` for `{key}` alone is not implemented"));
            }
            let mut section = Section { own, keys, theta: 0., max_positions: max_positions as f64 };
            section.theta = section.positive_or("rope_theta", Some(keys.required(theta_key)?))?;
            section.rope(section.pairs(head_dim)?)
        };
        sections.into_iter().map(rope).collect()
    }
}

impl Section<'_> {
    fn get(&self, key: &str) -> Option<&Value> {
        self.own.get(key).filter(|value| !value.is_null())
    }

    fn positive_or(&self, key: &str, default: Option<f64>) -> Result<f64, String> {
        let number = self.get(key).map_or(default, Value::as_f64).filter(|number| *number > 0.);
        number.ok_or(format!("the rotary embedding needs a positive `{key}`"))
    }

    /// How many pairs of a head's channels turn.
    fn pairs(&self, head_dim: usize) -> Result<usize, String> {
        const KEY: &str = "partial_rotary_factor";
        let given = self.get(KEY).or(self.keys.given.get(KEY)).unwrap_or(&Value::Null);
        let share = parse(KEY, given)?.unwrap_or(1.);
        let channels = (head_dim as f64 * share) as usize;
        if !head_dim.is_multiple_of(2) {
            return Err(format!(
                "`head_dim` is {head_dim}, but rotary embeddings need an even one"
            ));
        }
        let fits = (2..=head_dim).contains(&channels) && channels.is_multiple_of(2);
        if !fits || (share != 1. && !self.keys.reads(KEY)) {
            return Err(not_implemented(KEY, given));
        }
        Ok(channels / 2)
    }

    /// The length that the model was first trained on. One at the top of the config wins.
    fn original_positions(&self) -> Result<f64, String> {
        const KEY: &str = "original_max_position_embeddings";
        let at_top = parse::<f64>(KEY, self.keys.given.get(KEY).unwrap_or(&Value::Null))?;
        match at_top.or(self.keys.optional(KEY)?) {
            Some(positions) if positions > 1. => Ok(positions),
            Some(positions) => Err(format!("`{KEY}` is {positions}, but must be more than 1")),
            None => self.positive_or(KEY, Some(self.max_positions)),
        }
    }

    /// By how much the model's positions were extended.
    fn extension(&self) -> Result<f64, String> {
        self.positive_or("factor", Some(self.max_positions / self.original_positions()?))
    }

    fn rope(&self, pairs: usize) -> Result<RopeConfig, String> {
        // Rounded where transformers rounds, since late positions multiply any difference.
        let power = |pair: usize| self.theta.powf((pair as f32 / pairs as f32).into()) as f32;
        let powers = Vec::from_iter((0..pairs).map(power));
        let frequencies = powers.iter().map(|power| 1. / power).collect();
        let mut rope = RopeConfig { frequencies, long: None, attention_factor: 1. };
        let Some(kind) = self.get("rope_type").or(self.get("type")) else { return Ok(rope) };
        match kind.as_str().unwrap_or_default() {
            "default" => {}
            "linear" => slow_down(&mut rope, self.positive_or("factor", None)?, |_, _| 0.),
            "llama3" => self.llama3(&mut rope)?,
            "longrope" => self.longrope(&mut rope, &powers)?,
            "su" | "yarn" if self.keys.family.has_old_longrope_names => {
                self.longrope(&mut rope, &powers)?
            }
            "yarn" => self.yarn(&mut rope)?,
            _ => return Err(not_implemented("rope_type", kind)),
        }
        Ok(rope)
    }

    /// Slows the pairs that turn seldom within the original positions, and blends between those and the rest.
    fn llama3(&self, rope: &mut RopeConfig) -> Result<(), String> {
        let (factor, positions) = (self.positive_or("factor", None)?, self.original_positions()?);
        let low = self.positive_or("low_freq_factor", None)?;
        let high = self.positive_or("high_freq_factor", None)?;
        slow_down(rope, factor, |_, frequency| match positions * frequency / TAU {
            turns if turns < low => 0.,
            turns if turns >= high => 1.,
            turns => (turns - low) / (high - low),
        });
        Ok(())
    }

    /// As Llama 3's, but the blend is linear in the pair's index, and the scores grow.
    fn yarn(&self, rope: &mut RopeConfig) -> Result<(), String> {
        let (factor, positions) = (self.extension()?, self.original_positions()?);
        let pairs = rope.frequencies.len() as f64;
        // transformers takes 0 for absent in these keys.
        let nonzero = |key| -> Result<_, String> {
            let number = parse::<f64>(key, self.get(key).unwrap_or(&Value::Null))?;
            number.filter(|number| *number != 0.).map(|_| self.positive_or(key, None)).transpose()
        };
        let pair_that_turns =
            |turns: f64| pairs * (positions / (turns * TAU)).ln() / self.theta.ln();
        let mut first = pair_that_turns(nonzero("beta_fast")?.unwrap_or(32.));
        let mut last = pair_that_turns(nonzero("beta_slow")?.unwrap_or(1.));
        if self.own.get("truncate").is_none_or(|truncate| *truncate == true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.), last.min(2. * pairs - 1.));
        let span = if first == last { 0.001 } else { last - first };
        slow_down(rope, factor, |pair, _| 1. - ((pair as f64 - first) / span).clamp(0., 1.));

        let growth = |rate: f64| 1. + 0.1 * rate * factor.max(1.).ln();
        let usual = match nonzero("mscale")?.zip(nonzero("mscale_all_dim")?) {
            Some((own, of_all)) => growth(own) / growth(of_all),
            None => growth(1.),
        };
        rope.attention_factor = self.positive_or("attention_factor", Some(usual))?;
        Ok(())
    }

    /// Each pair has a factor of its own for short samples, and another for long ones.
    fn longrope(&self, rope: &mut RopeConfig, powers: &[f32]) -> Result<(), String> {
        let frequencies = |key: &str| {
            let factors: Vec<f32> =
                parse(key, self.get(key).unwrap_or(&Value::Null))?.unwrap_or_default();
            if factors.len() != powers.len() || factors.iter().any(|factor| *factor <= 0.) {
                return Err(format!(
                    "long rope needs {} positive numbers in `{key}`",
                    powers.len()
                ));
            }
            Ok(factors.iter().zip(powers).map(|(factor, power)| 1. / (factor * power)).collect())
        };
        let positions = self.original_positions()?;
        rope.frequencies = frequencies("short_factor")?;
        rope.long = Some((positions as usize, frequencies("long_factor")?));
        let usual = (1. + self.extension()?.max(1.).ln() / positions.ln()).sqrt();
        rope.attention_factor = self.positive_or("attention_factor", Some(usual))?;
        Ok(())
    }
}

/// Divides each frequency by `factor`, but for the share of it that `kept` gives for its index and value.
fn slow_down(rope: &mut RopeConfig, factor: f64, kept: impl Fn(usize, f64) -> f64) {
    for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
        let (plain, kept) = (f64::from(*frequency), kept(pair, (*frequency).into()));
        *frequency = (plain * (kept + (1. - kept) / factor)) as f32;
    }
}

/// The object under `key`, which is empty if that is absent or null.
fn object(within: &Map<String, Value>, key: &str) -> Result<Map<String, Value>, String> {
    match within.get(key) {
        None | Some(Value::Null) => Ok(Map::new()),
        Some(Value::Object(entries)) => Ok(entries.clone()),
        Some(other) => Err(format!("`{key}` is {other}, not an object")),
    }
}
