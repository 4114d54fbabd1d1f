//! Compares one step's rows with the orders.

use std::collections::{HashMap, HashSet};

use crate::tables::Row;

/// Each kind of fault in `rows`, with the orders that have it. `placed` is in commit order.
pub fn faults(
    committed: &HashSet<i64>,
    placed: &[Row],
    rows: &[Row],
) -> Vec<(&'static str, Vec<i64>)> {
    let turns: HashMap<_, _> = placed.iter().map(|row| row.order).zip(0_usize..).collect();
    let (mut seen, mut latest) = (HashSet::new(), HashMap::new());
    let (mut rolled_back, mut repeated, mut overtaken) = (Vec::new(), Vec::new(), Vec::new());
    for &Row { order, customer } in rows {
        if !committed.contains(&order) {
            rolled_back.push(order);
        } else if !seen.insert(order) {
            repeated.push(order);
        } else if let Some(&turn) = turns.get(&order) {
            let latest = latest.entry(customer).or_insert(turn);
            if turn < *latest {
                overtaken.push(order);
            }
            *latest = turn.max(*latest);
        }
    }
    let mut missing: Vec<_> = committed.difference(&seen).copied().collect();
    missing.sort_unstable();

    let mut faults = vec![
        ("missing", missing),
        ("repeated", repeated),
        ("rolled back", rolled_back),
        ("out of order", overtaken),
    ];
    faults.retain(|(_, orders)| !orders.is_empty());
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Orders 3, 2 and 1 committed in that order. The odd ones have the same customer.
    fn faults_of(orders: &[i64]) -> Vec<(&'static str, Vec<i64>)> {
        let row = |&order: &i64| Row { order, customer: order % 2 };
        let rows: Vec<_> = orders.iter().map(row).collect();
        faults(&[1, 2, 3].into(), &[3, 2, 1].each_ref().map(row), &rows)
    }

    #[test]
    fn customers_may_overtake_each_other() {
        assert_eq!(faults_of(&[3, 1, 2]), []);
    }

    #[test]
    fn each_kind_of_fault_is_found() {
        assert_eq!(faults_of(&[3, 1]), [("missing", vec![2])]);
        assert_eq!(faults_of(&[3, 2, 1, 3]), [("repeated", vec![3])]);
        assert_eq!(faults_of(&[3, 2, 1, 4]), [("rolled back", vec![4])]);
        assert_eq!(faults_of(&[1, 2, 3]), [("out of order", vec![3])]);
    }
}
