"""`elbowroom-grpo`, in the form that `torchrun -m` starts."""

from .cli.main import main

raise SystemExit(main())
