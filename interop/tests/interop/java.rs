//! Runs what `interop/run` has built.

use std::process::Command;

/// Runs the class `main` of the Maven project in the folder `project`, and logs to its
/// `target/{log}.log`.
pub(crate) fn command(project: &str, main: &str, log: &str) -> Command {
    let target = format!("{}/{project}/target", env!("CARGO_MANIFEST_DIR"));
    let jars = std::fs::read_to_string(format!("{target}/classpath"))
        .expect("the Java side is built; `interop/run` does that");
    let mut java = Command::new("java");
    java.args([
        // A short run gains nothing from the optimising compiler.
        "-XX:TieredStopAtLevel=1",
        &format!("-Dorg.slf4j.simpleLogger.logFile={target}/{log}.log"),
        "-cp",
        &format!("{target}/classes:{jars}"),
        main,
    ]);
    java
}
