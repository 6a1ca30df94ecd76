from mirgemm.profiling.cli import main

raise SystemExit(main())
