import React, { useState } from 'react';

import { earlierRuns, IEarlierRun } from './api';

function score({ figures }: IEarlierRun): string {
  const name = ['val_loss', 'loss'].find(key => key in figures);
  return name ? ` · ${name} ${figures[name]?.toPrecision(4) ?? 'NaN'}` : '';
}

/** The runs on disk. They are read each time that the list is opened. */
export function EarlierRuns(): JSX.Element {
  const [runs, setRuns] = useState<IEarlierRun[]>([]);
  const [note, setNote] = useState('');
  const load = async () => {
    try {
      const found = await earlierRuns();
      setRuns(found);
      setNote(found.length ? '' : 'No runs yet.');
    } catch (error) {
      setNote(String(error));
    }
  };
  return (
    <section>
      <details
        className="dtf-earlier"
        onToggle={event => (event.currentTarget.open ? void load() : setRuns([]))}
      >
        <summary>Earlier runs</summary>
        {runs.map(run => (
          <div key={run.id}>
            {run.name} · {run.state}
            <div className="dtf-muted">
              {new Date(run.started * 1000).toLocaleString()}
              {score(run)}
            </div>
          </div>
        ))}
        <span className="dtf-muted">{note}</span>
      </details>
    </section>
  );
}
