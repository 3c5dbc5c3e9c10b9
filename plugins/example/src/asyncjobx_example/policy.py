"""The policy's entry point. It is off until `example-policy.toml` lies beside the site's file.

If that file has a mistake, this module fails to import, and so nothing is submitted.
"""

import os

_SITE_FILE = os.environ.get("ASYNCJOBX_SITE_CONFIG") or "/etc/asyncjobx/config.toml"
_RULES_FILE = os.path.join(os.path.dirname(_SITE_FILE), "example-policy.toml")

priority = 100  # after other policies, so that their edits keep to the limits too
asyncjobx_admit = None

if os.path.lexists(_RULES_FILE):
    from asyncjobx_example.rules import Rules

    _rules = Rules.read(_RULES_FILE)
    asyncjobx_admit, allow_edited_plans = _rules.asyncjobx_admit, _rules.allow_edited_plans
