"""The built-in commands, each the name of a module here, in the order that `--help` shows."""

GROUPS = {
    "start": {
        "run": "Run a component, an app file or a command",
        "sweep": "Run one app for each combination of values",
        "rerun": "Run an app again, with the same options and code",
    },
    "follow": {
        "watch": "Follow the states and logs of many apps, live",
        "status": "Show the state of apps and their replicas",
        "log": "Print the logs of apps",
        "wait": "Wait for apps to end",
        "list": "List apps",
        "results": "Rank the trials of a sweep by their metrics",
        "describe": "Print an app as it was submitted",
        "exec": "Run a command or a shell where a replica runs",
        "pull": "Copy the outputs of apps to this machine",
        "tracker": "Query what apps have recorded",
    },
    "stop": {
        "cancel": "Stop apps, and keep their records and logs",
        "delete": "Stop apps, and remove all but their outputs",
    },
    "set up": {
        "builtins": "List the components",
        "resources": "List the named resources",
        "runopts": "Show the options of schedulers",
        "plugins": "List what is installed, and what is in use",
        "config": "Show each setting and where it came from",
        "configure": "Write a configuration file to start from",
        "completion": "Print the completion script for a shell",
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}
