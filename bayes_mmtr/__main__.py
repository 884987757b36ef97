from bayes_mmtr.cli import main

raise SystemExit(main())
