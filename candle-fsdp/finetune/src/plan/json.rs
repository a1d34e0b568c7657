//! A plan for programs. Sizes are in bytes.

use candle_fsdp::train::Forecast;
use serde_json::{Map, Value, json};

use super::Plan;
use super::search::fits;
use super::text::{COLLECTIVES, parts_of};

pub fn of(plan: &Plan) -> Value {
    let forecast = &plan.forecast;
    let units = forecast.units.iter().map(|unit| {
        json!({
            "name": unit.name,
            "parameters": unit.parameters,
            "gathered": unit.gathered_bytes,
            "checkpointed": unit.checkpointed,
        })
    });
    let mut all = json!({
        "ranks": plan.ranks,
        "parameters": forecast.parameters,
        "trained_parameters": forecast.trained_parameters,
        "tokens": plan.tokens,
        "micro_batches": plan.split.micro_batches,
        "micro_batch_size": plan.split.samples,
        "units": Vec::from_iter(units),
    });
    if let Some(tokens) = plan.split.packed {
        all["micro_batch_tokens"] = tokens.into();
    }
    add_needs(&mut all, forecast);
    if let Some(advice) = &plan.advice {
        all["fits"] = fits(forecast, advice.limit).into();
        all["advice"] = json!({"fits": advice.fits(), "flags": advice.flags()});
        if let Some(flag) = &advice.longest {
            all["advice"]["longest"] = flag.as_str().into();
        }
        add_needs(&mut all["advice"], &advice.forecast);
    }
    all
}

fn add_needs(to: &mut Value, forecast: &Forecast) {
    let Forecast { peak, highest, host, traffic, traffic_between_hosts, .. } = forecast;
    for (key, footprint) in
        [("peak", Some(peak)), ("highest", Some(highest)), ("host", host.as_ref())]
    {
        let Some(footprint) = footprint else { continue };
        to[key] = Value::Object(Map::from_iter(
            parts_of(footprint).map(|(name, bytes)| (name.into(), bytes.into())),
        ));
        // The kinds of memory reach their highest at different times, so their sum would mean nothing.
        if key != "highest" {
            to[key]["total"] = footprint.total().into();
        }
    }
    to["sent"] = json!({
        "total": traffic.total().bytes,
        "between_hosts": traffic_between_hosts.total().bytes,
    });
    for (name, kind) in COLLECTIVES {
        to["sent"][name.replace('-', "_")] = traffic.of(kind).bytes.into();
    }
}
