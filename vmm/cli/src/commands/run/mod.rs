//! `calve run`

mod args;

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use calve_sandbox::{Builder, Command, Sandbox};

pub(super) use self::args::Args;
use super::console;
use crate::process::report;
use crate::{foreground, progress, rule_flags, status};

pub(super) fn run(args: &Args) -> Result<u8> {
    args.status.record(|| boot(args))
}

fn boot(args: &Args) -> Result<u8> {
    ensure!(
        !(args.rm && args.sandbox.detach),
        "a detached sandbox outlives its command, so it takes no --rm; use --ttl or `calve rm`"
    );
    args.input.apply()?;
    let asks_for_sandbox =
        !(args.argv.is_empty() && args.command.is_empty() && args.sandbox.is_empty())
            || args.tty
            || args.entrypoint.is_some()
            || args.status.status_file.is_some()
            || args.disk_size.is_some()
            || args.modules.is_some();
    if let Some(rom) = &args.firmware {
        ensure!(!asks_for_sandbox, "--firmware takes no command, and none of a sandbox's flags");
        return console::run(args, rom);
    }
    let builder = match (&args.rootfs, &args.image, &args.kernel) {
        (Some(path), ..) => Builder::from_rootfs(path),
        (_, Some(reference), _) => Builder::from_image(reference),
        // A kernel that is not Linux can be a sandbox if it speaks the agent's protocol.
        (.., Some(kernel)) if asks_for_sandbox || args.devices.is_empty() && is_linux(kernel) => {
            Builder::from_kernel(kernel)
        }
        (.., Some(kernel)) => return console::run(args, kernel),
        (None, None, None) if !args.argv.is_empty() => {
            bail!("give --rootfs, --image or --kernel, as in `calve run --image NAME -- COMMAND`")
        }
        (None, None, None) => {
            bail!("give --rootfs, --image, --kernel or --firmware; see `calve run --help`")
        }
    };
    ensure!(
        args.devices.is_empty(),
        "--initrd, --disk, --tap, --vsock and --pci go with --kernel alone, and not with a sandbox"
    );
    let sandbox = start(args, builder)?;

    let command = sandbox.image_command(&args.argv);
    if args.sandbox.detach {
        if let Some(mut command) = command {
            command.start_main()?;
        }
        let info = sandbox.detach()?;
        super::print_result(&info.name, Some(&info))?;
        return Ok(status::SUCCESS);
    }
    let wants_terminal =
        args.tty || args.argv.is_empty() && io::stdin().is_terminal() && io::stdout().is_terminal();
    let mut command = command.unwrap_or_else(|| sandbox.command("/bin/sh"));
    let limit = args.command.time_limit();
    let result = foreground::run(&mut command, Command::spawn_main, wants_terminal, limit);
    rule_flags::report_denials(&sandbox, &result);
    result
}

fn is_linux(kernel: &Path) -> bool {
    matches!(calve_image::kernel_release(kernel), Ok(Some(_)))
}

fn start(args: &Args, builder: Builder) -> Result<Sandbox> {
    let mut builder =
        args.sandbox.apply(&args.command, None, builder)?.vcpus(args.cpus).memory_mib(args.mem);
    if let Some(kernel) = &args.kernel {
        builder = builder.kernel(kernel);
        // A kernel under test may hang before there is a command.
        if let Some(timeout) = args.command.timeout {
            builder = builder.start_timeout(timeout);
        }
    }
    if let Some(when) = args.pull {
        builder = builder.pull(when.into());
    }
    if let Some(program) = &args.entrypoint {
        builder = builder.entrypoint(Some(program).filter(|program| !program.is_empty()));
    }
    if let Some(mib) = args.disk_size {
        builder = builder.disk_size_mib(mib);
    }
    if let Some(baseline) = args.cpu {
        builder = builder.cpu(baseline);
    }
    if let Some(directory) = &args.modules {
        builder = builder.modules(directory);
    }
    for argument in &args.append {
        builder = builder.kernel_argument(argument);
    }
    let sandbox = if args.console {
        builder.show_console().start()?
    } else {
        progress::show("starting", |set_label| {
            builder.start_with_progress(|it| set_label(progress::label(it)))
        })?
    };
    sandbox.info().warnings.iter().for_each(report);
    Ok(sandbox)
}
