from nnrmt.cli import main

raise SystemExit(main())
