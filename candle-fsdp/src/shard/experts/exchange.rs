//! An all-to-all that gradients flow back through.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_fsdp_kernels as kernels;

use crate::autograd::Node;
use crate::comm::{Group, Routes};
use crate::memory::{Buffer, Float, read};

/// An all-to-all of rows, which are put in another order on arrival. The reverse exchange is its backward.
#[derive(Clone)]
pub(crate) struct Exchange {
    group: Group,
    name: String,
    routes: Routes,
    /// Two optional permutations of the rows: one before they are sent, and one after they arrive.
    orders: [Option<Arc<[usize]>>; 2],
}

impl Exchange {
    pub fn new(
        group: Group,
        name: String,
        routes: Routes,
        order_on_arrival: Option<Vec<usize>>,
    ) -> Self {
        Self { group, name, routes, orders: [None, order_on_arrival.map(Arc::from)] }
    }

    pub fn reversed(&self) -> Self {
        let undo = |order: &Option<Arc<[usize]>>| {
            order.as_ref().map(|order| {
                let mut inverse = vec![0; order.len()];
                order.iter().enumerate().for_each(|(at, row)| inverse[*row] = at);
                inverse.into()
            })
        };
        Self {
            routes: self.routes.reversed(),
            orders: [undo(&self.orders[1]), undo(&self.orders[0])],
            ..self.clone()
        }
    }

    /// Returns the rows that came and, if it was recorded, the node's token. With `earlier`, it is recorded
    /// whether or not this rank's rows need a gradient.
    pub fn run(&self, rows: &Tensor, earlier: Option<Tensor>) -> Result<(Tensor, Option<Tensor>)> {
        let (mut dims, mut node) = (rows.dims().to_vec(), Node::new([rows], earlier)?);
        dims[0] = self.routes.received().iter().sum();
        let arrived = self.send(rows)?;
        let (back, float, token) = (self.reversed(), arrived.float(), node.token().cloned());
        let output = node.output(arrived, dims.clone())?;
        node.on_backward(move |mut gradients, input_grads| {
            // The others wait for this rank's rows even if it has no gradient for them.
            let gradient = gradients
                .pop()
                .flatten()
                .map_or_else(|| back.zeros(float, dims.iter().product()), Ok)?;
            input_grads.add(0, back.send(&gradient.into_tensor(dims))?)
        });
        Ok((output, token))
    }

    fn zeros(&self, float: Float, len: usize) -> Result<Buffer> {
        Buffer::filled(self.group.place(), float, len, kernels::clear)
    }

    fn send(&self, rows: &Tensor) -> Result<Buffer> {
        let (mut rows, width) = (rows.detach().contiguous()?, rows.dims()[1..].iter().product());
        if let Some(order) = &self.orders[0] {
            let sorted = Buffer::like(&rows, rows.elem_count(), |out| {
                kernels::take_rows(order, width, read(&rows)?.input(), out)
            });
            rows = sorted?.into_tensor(rows.shape());
        }
        let arrived = self.group.send_rows(&self.name, &self.routes, &rows)?;
        let Some(order) = &self.orders[1] else { return Ok(arrived) };
        Buffer::filled(arrived.place(), arrived.float(), arrived.len(), |out| {
            kernels::take_rows(order, width, arrived.input(), out)
        })
    }
}

/// [`Group::all_to_all`] for floats on the group's device, with a backward pass that sends the gradients
/// back the way the rows came.
///
/// If the rows need a gradient on one member, they must on all, and every member's loss must depend on
/// its result. [`Unit::dispatch`](crate::Unit::dispatch) sees to that by itself.
pub fn all_to_all(group: &Group, rows: &Tensor, counts: &[usize]) -> Result<(Tensor, Vec<usize>)> {
    const NAME: &str = "rows with a gradient";
    let routes = group.routes(NAME, rows, counts)?;
    let received = routes.received();
    Ok((Exchange::new(group.clone(), NAME.into(), routes, None).run(rows, None)?.0, received))
}
