//! Makes flags of the library's load options.

use std::marker::PhantomData;

use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches};
use hanzo_engine::config::{Commands, Flag, LoadOption, LoadSettings, OPTION_GROUPS, Spelling, ValueKind};
use serde_json::Value;

/// The flags of the load options that are meant for one set of commands. A command flattens one of these for each set
/// that it belongs to.
pub struct OptionFlags<Set> {
    pub settings: LoadSettings,
    set: PhantomData<Set>,
}

/// Stands for a variant of [`Commands`] as a type, since clap makes a command's flags before it has any value.
pub trait CommandSet {
    const COMMANDS: Commands;
}

macro_rules! command_sets {
    ($($name:ident),+) => {$(
        pub enum $name {}

        impl CommandSet for $name {
            const COMMANDS: Commands = Commands::$name;
        }
    )+};
}

command_sets!(All, ReadingWeights, Running, Chatting, Serving);

fn flag_for<Set: CommandSet>(option: &LoadOption) -> Option<Flag> {
    option.flag.filter(|flag| flag.commands == Set::COMMANDS)
}

fn argument(option: &'static LoadOption, flag: Flag) -> Arg {
    let mut help = option.help.to_owned();
    if option.value.is_list() {
        help += "; may be repeated";
    }
    if let Some(default) = option.default {
        help += &format!(" [default: {default}]");
    }
    let argument = Arg::new(option.name)
        .long(flag.name.trim_start_matches('-'))
        .visible_aliases(flag.alias)
        .help(help)
        .action(if option.value.is_list() { ArgAction::Append } else { ArgAction::Set })
        .value_parser(|text: &str| option.parse_flag(text));
    match option.value {
        ValueKind::Switch(_) => argument.num_args(0).default_missing_value("true"),
        ValueKind::Integer(_) => argument.value_name(flag.value_name).allow_negative_numbers(true),
        _ => argument.value_name(flag.value_name),
    }
}

impl<Set: CommandSet> clap::Args for OptionFlags<Set> {
    fn augment_args(mut command: Command) -> Command {
        for group in OPTION_GROUPS {
            for option in group.options {
                if let Some(flag) = flag_for::<Set>(option) {
                    command = command.arg(argument(option, flag).help_heading(group.title));
                }
            }
        }
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<Set: CommandSet> FromArgMatches for OptionFlags<Set> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self { settings: LoadSettings::new(Spelling::Flag), set: PhantomData };
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for option in LoadOption::all().filter(|option| flag_for::<Set>(option).is_some()) {
            let Some(values) = matches.get_many::<Value>(option.name) else { continue };
            let mut values: Vec<_> = values.cloned().collect();
            let value = if option.value.is_list() { Value::Array(values) } else { values.swap_remove(0) };
            self.settings.set(option.name, value);
        }
        Ok(())
    }
}
