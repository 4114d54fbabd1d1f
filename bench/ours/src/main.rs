//! The variants that need only the default features.

fn main() -> anyhow::Result<()> {
    ours::compete(ours::consume::configure)
}
